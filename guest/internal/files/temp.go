package files

import (
	"errors"
	"io"
	"io/fs"
	"log"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/account"
)

const (
	// uploadPrefix starts the temporary name of a file that is being uploaded.
	uploadPrefix = ".coppice-upload-"
	// linkDir has a symbolic link to each such file, so that a boot can find it.
	linkDir = "/tmp/"
	// overwriteSuffix ends the temporary name if the target exists.
	overwriteSuffix = "-over"
)

// tempFiles creates one call's temporary files, of which one exists at a time.
type tempFiles struct {
	name string
	user account.User
	// buffer is made when it is first needed.
	buffer []byte
	// last is the latest file's path, and linked is whether linkDir has a link to it.
	last   string
	linked bool
}

func newTempFiles(user account.User) *tempFiles {
	return &tempFiles{name: uploadPrefix + strconv.FormatUint(rand.Uint64(), 36), user: user}
}

// bufferFor returns a buffer to copy content with, unless it needs none.
func (t *tempFiles) bufferFor(content io.Reader) []byte {
	if _, inMemory := content.(io.WriterTo); t.buffer == nil && !inMemory {
		t.buffer = make([]byte, chunkSize)
	}
	return t.buffer
}

// createBeside creates a temporary file in name's directory, which it makes if necessary.
// os.CreateTemp would spend five more system calls on offering the file to the poller.
func (t *tempFiles) createBeside(name string, mode uint32, suffix string) (*os.File, error) {
	const flags = unix.O_RDWR | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC
	dir, _ := path.Split(name)
	temp := dir + t.name + suffix
	fd, err := unix.Open(temp, flags, mode)
	if errors.Is(err, fs.ErrNotExist) {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
		fd, err = unix.Open(temp, flags, mode)
	}
	if err != nil {
		return nil, err
	}
	if temp != t.last {
		t.close()
		// An upload to a filesystem in memory needs no link, and must not change the disk.
		t.last, t.linked = temp, besideLinks(fd) && unix.Symlink(temp, t.link()) == nil
	}
	return os.NewFile(uintptr(fd), temp), nil
}

// besideLinks reports whether a file is on the same filesystem as linkDir.
func besideLinks(fd int) bool {
	var file, links unix.Stat_t
	return unix.Fstat(fd, &file) == nil && unix.Stat(linkDir, &links) == nil && file.Dev == links.Dev
}

func (t *tempFiles) link() string { return linkDir + t.name + ".link" }

func (t *tempFiles) close() {
	if t.linked {
		_ = unix.Unlink(t.link())
	}
}

// RecoverUploads finishes the uploads that were being copied over their targets when the disk was
// last in use, and deletes all temporary files. It must run before any new upload.
func RecoverUploads() {
	commits, _ := filepath.Glob(linkDir + uploadPrefix + "*" + commitSuffix)
	for _, record := range commits {
		if err := repeatCommit(record); err != nil {
			log.Printf("cannot finish the upload of %s: %v", record, err)
		}
		_ = unix.Unlink(record)
	}
	links, _ := filepath.Glob(linkDir + uploadPrefix + "*.link")
	for _, link := range links {
		// Any user can make a link, so it may only name a temporary file.
		if temp, err := os.Readlink(link); err == nil && strings.TrimSuffix(path.Base(temp), overwriteSuffix)+".link" == path.Base(link) {
			_ = unix.Unlink(temp)
			_ = unix.Unlink(link)
		}
	}
}
