package builder

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/moby/sys/user"
	mode "github.com/tonistiigi/dchapes-mode"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/archive"
)

// maxAccounts limits how much of /etc/passwd and /etc/group is read, because a step may have
// written anything there.
const maxAccounts = 4 << 20

// parseMode returns what --chmod does to an entry.
func parseMode(text string) (func(*tar.Header), error) {
	if text == "" {
		return func(*tar.Header) {}, nil
	}
	if bits, err := strconv.ParseUint(text, 8, 12); err == nil {
		return func(h *tar.Header) { h.Mode = int64(bits) }, nil
	}
	changes, err := mode.ParseWithUmask(text, 0)
	if err != nil || strings.Trim(text, "0123456789") == "" {
		return nil, fmt.Errorf("the mode %q is neither octal, such as 755, nor symbolic, such as u=rwX,go=rX", text)
	}
	return func(h *tar.Header) { h.Mode = archive.ModeBits(changes.Apply(h.FileInfo().Mode())) }, nil
}

// lookUp resolves USER[:GROUP] in the stage. A bare number is both the user and the group.
func (s *Stage) lookUp(ctx context.Context, owner string) (uid, gid int, _ error) {
	if number, err := strconv.Atoi("0" + owner); err == nil {
		return number, number, nil
	}
	var files [2]bytes.Buffer
	for i, name := range []string{"/etc/passwd", "/etc/group"} {
		err := pipe(
			func(w io.Writer) error {
				return s.b.Client.Download(ctx, s.session, name, w, client.TransferOptions{User: root})
			},
			func(r io.Reader) error { _, err := files[i].ReadFrom(io.LimitReader(r, maxAccounts)); return err })
		if err != nil && status.Code(err) != codes.NotFound {
			return 0, 0, err
		}
	}
	// Root needs no entry.
	files[0].WriteString("\nroot:x:0:0:::\n")
	files[1].WriteString("\nroot:x:0:\n")
	found, err := user.GetExecUser(owner, nil, &files[0], &files[1])
	if err != nil {
		return 0, 0, fmt.Errorf("the owner %q: %w", owner, err)
	}
	return found.Uid, found.Gid, nil
}
