package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/aymanbagabas/go-udiff"
	"github.com/docker/go-units"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxPatched is the largest file whose text is compared.
const maxPatched = 8 * units.MiB

// patch says how a file has changed, as a unified diff where it is text. It is empty
// if there is no more to say than the summary does.
func (d *differ) patch(ctx context.Context, page *coppicev1.DiffFilesResponse, change *coppicev1.FileChange) (string, error) {
	before, after := change.GetBefore(), change.GetAfter()
	var notes []string
	if was, is := describeFile(before), describeFile(after); before != nil && after != nil && was != is {
		notes = append(notes, was+" became "+is)
	}
	var text string
	switch {
	case change.GetContent() == coppicev1.ContentComparison_CONTENT_COMPARISON_SAME:
	case max(regularSize(before), regularSize(after)) > maxPatched:
		notes = append(notes, "over "+output.Size(maxPatched)+", so its text is not compared")
	default:
		was, wasErr := d.read(ctx, page.GetFromSnapshotId(), client.PathOf(change), before)
		is, isErr := d.read(ctx, page.GetToSnapshotId(), client.PathOf(change), after)
		if err := cmp.Or(wasErr, isErr); err != nil {
			return "", err
		}
		if strings.ContainsRune(was+is, 0) {
			notes = append(notes, "binary")
		} else {
			text = udiff.Unified(patchName("a", before), patchName("b", after), was, is)
		}
	}
	if len(notes) > 0 {
		text = output.Escape(summary(change)+" ("+strings.Join(notes, "; ")+")", "") + "\n" + text
	}
	return text, nil
}

// describeFile describes a file's type, mode and owner.
func describeFile(file *coppicev1.FileInfo) string {
	if file.GetType() == coppicev1.FileType_FILE_TYPE_SYMLINK {
		return fmt.Sprintf("link to %s of %s:%s", file.GetLinkTarget(), file.GetOwner(), file.GetGroup())
	}
	return fmt.Sprintf("%s %04o of %s:%s", output.Word(file.GetType()), file.GetMode(), file.GetOwner(), file.GetGroup())
}

func regularSize(file *coppicev1.FileInfo) uint64 {
	if file.GetType() != coppicev1.FileType_FILE_TYPE_FILE {
		return 0
	}
	return file.GetSize()
}

func patchName(side string, file *coppicev1.FileInfo) string {
	if file.GetType() != coppicev1.FileType_FILE_TYPE_FILE {
		return "/dev/null"
	}
	return side + output.Escape(file.GetPath(), "")
}

func (d *differ) read(ctx context.Context, snapshot, path string, file *coppicev1.FileInfo) (string, error) {
	if regularSize(file) == 0 {
		return "", nil
	}
	var content cappedBuffer
	err := d.client.Download(ctx, d.session, path, &content, client.TransferOptions{Snapshot: snapshot, User: "0"})
	return content.String(), err
}

// cappedBuffer limits a download itself, because the size that a guest reports cannot be
// trusted.
type cappedBuffer struct{ bytes.Buffer }

func (b *cappedBuffer) Write(data []byte) (int, error) {
	if b.Len()+len(data) > maxPatched {
		return 0, errors.New("a file is longer than its size says")
	}
	return b.Buffer.Write(data)
}
