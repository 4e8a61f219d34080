package console

import (
	"bytes"
	"net/http"
	"strings"

	"github.com/aymanbagabas/go-udiff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/services/edge/internal/reply"
)

// maxPatched is the size of the largest file whose text is compared.
const maxPatched = 1 << 20

// download sends a file, or a directory as a tar archive.
func (s server) download(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	// A guest's file must not run as a page in the console's origin.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", "attachment")
	begun := false
	err := s.api.Download(r.Context(), query.Get("session"), query.Get("path"), w, client.TransferOptions{
		Snapshot: query.Get("snapshot"), Archive: query.Has("archive"), OnProgress: func(uint64) { begun = true },
	})
	if err != nil && begun {
		panic(http.ErrAbortHandler) // A partial file must not look complete.
	}
	return err
}

func (s server) upload(_ http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	return s.api.Upload(r.Context(), query.Get("session"), query.Get("path"), r.Body, client.TransferOptions{})
}

// patch compares a file in two snapshots. The page omits a snapshot in which the path is not a
// file.
func (s server) patch(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	var texts [2]cappedBuffer
	for i, snapshot := range []string{query.Get("from"), query.Get("to")} {
		if snapshot == "" {
			continue
		}
		// Read as root, since a diff shows all files whatever their permissions.
		if err := s.api.Download(r.Context(), query.Get("session"), query.Get("path"), &texts[i], client.TransferOptions{Snapshot: snapshot, User: "0"}); err != nil {
			return err
		}
	}
	was, is := texts[0].String(), texts[1].String()
	if strings.ContainsRune(was, 0) || strings.ContainsRune(is, 0) {
		return status.Error(codes.FailedPrecondition, "this file is not text")
	}
	reply.JSON(w, http.StatusOK, udiff.Unified("before", "after", was, is))
	return nil
}

// cappedBuffer enforces maxPatched itself, since a sandbox may lie about a file's size.
type cappedBuffer struct{ bytes.Buffer }

func (b *cappedBuffer) Write(data []byte) (int, error) {
	if b.Len()+len(data) > maxPatched {
		return 0, status.Error(codes.FailedPrecondition, "this file is over 1 MiB, so its text is not compared")
	}
	return b.Buffer.Write(data)
}
