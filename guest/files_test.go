package main

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func at(path string) *coppicev1.Location { return &coppicev1.Location{Path: path} }

func (s *sandbox) openUpload(request *guestv1.OpenUploadRequest) error {
	_, err := s.OpenUpload(s.ctx, request)
	return err
}

func (s *sandbox) closeTransfer(id string) {
	_, err := s.CloseTransfer(s.ctx, &guestv1.CloseTransferRequest{Id: id})
	require.NoError(s.t, err)
}

func (s *sandbox) upload(request *guestv1.OpenUploadRequest, data []byte) error {
	request.Id = newID()
	defer s.closeTransfer(request.GetId())
	err := s.openUpload(request)
	for last := false; err == nil && !last; {
		n := min(len(data), 1<<20)
		last = n == len(data)
		_, err = s.WriteInput(s.ctx, &guestv1.WriteInputRequest{Id: request.GetId(), Data: data[:n], Close: last})
		data = data[n:]
	}
	return err
}

func (s *sandbox) download(request *guestv1.OpenDownloadRequest) ([]byte, error) {
	request.Id = newID()
	defer s.closeTransfer(request.GetId())
	if _, err := s.OpenDownload(s.ctx, request); err != nil {
		return nil, err
	}
	r, err := s.read(&guestv1.ReadOutputRequest{Id: request.GetId(), Cursor: &coppicev1.Cursor{StdoutOffset: request.GetOffset()}})
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return r.stdout, err
}

func testFiles(t *testing.T, s *sandbox) {
	for _, call := range []string{"first", "first", "second"} {
		made, err := s.MakeDirectory(s.ctx, &guestv1.MakeDirectoryRequest{CallId: call, Location: at("~/a/b")})
		require.NoError(t, err)
		assert.Equal(t, call == "first", made.GetCreated())
		assert.Equal(t, "user", made.GetFile().GetOwner())
	}
	_, err := s.MakeDirectory(s.ctx, &guestv1.MakeDirectoryRequest{Location: at("/etc/mine")})
	s.requireCode(codes.PermissionDenied, err)

	s.sh(`cd a/b; touch $(seq -w 250) $'\xff'`)
	for range 2 {
		_, err = s.MoveFile(s.ctx, &guestv1.MoveFileRequest{CallId: "move", Location: at("a/b"), Destination: "c/d"})
		require.NoError(t, err)
	}
	var paths []string
	for request := (&guestv1.ListDirectoryRequest{Location: at("c/d")}); ; {
		page, err := s.ListDirectory(s.ctx, request)
		require.NoError(t, err)
		for _, file := range page.GetFiles() {
			paths = append(paths, file.GetPath())
		}
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			break
		}
	}
	assert.Len(t, paths, 251)
	assert.IsIncreasing(t, paths)

	_, err = s.RemoveFile(s.ctx, &guestv1.RemoveFileRequest{Location: at("c")})
	s.requireCode(codes.FailedPrecondition, err)
	_, err = s.RemoveFile(s.ctx, &guestv1.RemoveFileRequest{Location: at("c"), Recursive: true})
	require.NoError(t, err)
	_, err = s.StatFile(s.ctx, &guestv1.StatFileRequest{Location: at("c")})
	s.requireCode(codes.NotFound, err)
}

func testTransfers(t *testing.T, s *sandbox) {
	data := make([]byte, 15<<20)
	_, _ = rand.Read(data)
	s.sh("echo old >file; chmod 750 file; ln -s file link; mkfifo fifo; touch fixed; chmod 444 fixed")
	require.NoError(t, s.openUpload(&guestv1.OpenUploadRequest{Id: "dropped", Location: at("link")}))
	_, err := s.WriteInput(s.ctx, &guestv1.WriteInputRequest{Id: "dropped", Data: []byte("half")})
	require.NoError(t, err)
	s.closeTransfer("dropped")
	assert.Equal(t, "old", s.sh("cat file; ls -A | grep upload || true"))

	require.NoError(t, s.upload(&guestv1.OpenUploadRequest{Location: &coppicev1.Location{Path: "/home/user/link", User: "root"}}, data))
	assert.Equal(t, "750 user", s.sh("test -L link; stat -c '%a %U' file"))
	got, err := s.download(&guestv1.OpenDownloadRequest{Location: at("link"), Offset: 7})
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data[7:], got))
	for _, path := range []string{"new/empty", "new/empty", "file"} {
		require.NoError(t, s.upload(&guestv1.OpenUploadRequest{Location: at(path), Mode: new(uint32(0o600))}, nil))
		assert.Equal(t, "600 0 user", s.sh("stat -c '%a %s %U' "+path))
	}

	for path, code := range map[string]codes.Code{
		"/etc/shadow": codes.PermissionDenied, "/root/x": codes.PermissionDenied,
		"fifo": codes.InvalidArgument, "/dev/zero": codes.InvalidArgument, "/tmp": codes.InvalidArgument,
	} {
		_, err := s.download(&guestv1.OpenDownloadRequest{Location: at(path)})
		s.requireCode(code, err)
		s.requireCode(code, s.upload(&guestv1.OpenUploadRequest{Location: at(path)}, nil))
	}
	s.requireCode(codes.PermissionDenied, s.upload(&guestv1.OpenUploadRequest{Location: at("fixed")}, nil))
}

func testArchives(t *testing.T, s *sandbox) {
	s.sh("mkdir -p from/{empty,ro}; cd from; seq 9999 >ro/a; ln ro/a b; ln -s /nowhere c; chmod 555 ro")
	packed, err := s.download(&guestv1.OpenDownloadRequest{Location: at("from"), Archive: true})
	require.NoError(t, err)
	tail, err := s.download(&guestv1.OpenDownloadRequest{Location: at("from"), Archive: true, Offset: 1000})
	require.NoError(t, err)
	assert.Equal(t, packed[1000:], tail)
	const list = "cd %s; find . -printf '%%p %%y %%m %%n %%u %%l %%Ts\n' | sort; cksum b"
	for range 2 {
		require.NoError(t, s.upload(&guestv1.OpenUploadRequest{Location: at("to"), Archive: true}, packed))
	}
	s.sh("touch -r from to")
	assert.Equal(t, s.sh(fmt.Sprintf(list, "from")), s.sh(fmt.Sprintf(list, "to")))

	var escape bytes.Buffer
	require.NoError(t, tar.NewWriter(&escape).WriteHeader(&tar.Header{Name: "../out"}))
	for _, bad := range [][]byte{escape.Bytes(), bytes.Repeat([]byte("junk"), 1000)} {
		s.requireCode(codes.InvalidArgument, s.upload(&guestv1.OpenUploadRequest{Location: at("to"), Archive: true}, bad))
	}
}

// testCommitAfterCrash makes the files that a copy in place leaves when it is cut off.
func testCommitAfterCrash(t *testing.T, s *sandbox) {
	s.sh(`record() { echo '{"user": {"UID": '$1', "GID": '$1'}, "staged": "/home/user/.coppice-upload-a-over", "target": "'$2'"}'; }
echo whole >.coppice-upload-a-over; ln -s ~/.coppice-upload-a-over /tmp/.coppice-upload-a.link; printf wh >target; ln target other
record 1000 ~/target | sudo tee /tmp/.coppice-upload-a.commit
record 0 /etc/issue >/tmp/.coppice-upload-forged.commit; sync`)
	var booted *sandbox
	s.whilePaused(func() { booted = s.start(t, s.disk, "") })
	assert.Equal(t, "whole", booted.sh("cat other; { cat /etc/issue; ls -A . /tmp; } | grep -e whole -e upload || true"))
}
