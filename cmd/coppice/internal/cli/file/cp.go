// Package file holds `cp`, which copies files into, out of and between sessions.
package file

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/snapshot"
	"github.com/coppice/coppice/internal/archive"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// standardStream stands for standard input or output.
const standardStream = "-"

// location is one side of a copy. A local one has no session. One in a session's past has a
// point: a snapshot or a time.
type location struct {
	session, path string
	point         *string
}

// clockTime matches a point that contains colons itself, followed by the path.
var clockTime = regexp.MustCompile(`(?is)^((?:[\d-]{10}[T ])?\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?):(.*)$`)

// parseLocation parses ID[@POINT]:PATH. An argument is local if it has a path separator before
// its first colon, or on Windows if it begins with a drive.
func parseLocation(arg string) location {
	head, rest, found := strings.Cut(arg, ":")
	session, point, past := strings.Cut(head, "@")
	if !found || session == "" || strings.Contains(filepath.ToSlash(head), "/") || filepath.VolumeName(arg) != "" {
		return location{path: arg}
	}
	if !past {
		return location{session: session, path: cmp.Or(rest, "~")}
	}
	if parts := clockTime.FindStringSubmatch(point + ":" + rest); parts != nil {
		point, rest = parts[1], parts[2]
	}
	return location{session: session, path: cmp.Or(rest, "~"), point: &point}
}

// name is the file name that the source gets inside a target directory, or "." if only its
// contents are copied. It never comes from the guest.
func (p location) name() string {
	slashed := p.path
	if p.session == "" {
		slashed = filepath.ToSlash(p.path[len(filepath.VolumeName(p.path)):])
	}
	switch name := path.Base(slashed); {
	case name == ".." || name == "/":
		return "."
	case name == "~" && p.session != "":
		return "home"
	default:
		return name
	}
}

// copier carries out one `cp`.
type copier struct {
	client   *client.Client
	from, to location
	options  client.TransferOptions
	progress *output.Progress
}

// Command returns `cp`.
func Command() *cobra.Command {
	var user string
	cmd := &cobra.Command{
		Use: "cp SRC DST", Short: "Copy a file or folder into or out of a session", Args: command.Args(2, 2),
		Long: "Copy a file or folder as `cp -r` does. Either side may be ID:PATH, where PATH starts at\n" +
			"the user's home unless it is absolute. Write a local name that has a colon as ./a:b.\n" +
			"`-` is standard input or output, on which a folder comes as a tar archive.\n" +
			"A source written ID@POINT:PATH is read from a snapshot, or from a time such as '10m ago'.",
		Example: "  coppice cp ./project box:\n  coppice cp ./project/. box:/srv/app\n  coppice cp box:report.pdf .\n  coppice cp box@before:notes.txt box:",
	}
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
		cp := copier{client: c, from: parseLocation(args[0]), to: parseLocation(args[1])}
		if cp.from.session == "" && cp.to.session == "" {
			return command.UsageError(cmd, errors.New("neither side is in a session: write one as ID:PATH"))
		}
		if cp.from.path == "" || cp.to.path == "" {
			return command.UsageError(cmd, errors.New("a path is empty"))
		}
		if cp.to.point != nil {
			return command.UsageError(cmd, errors.New("a snapshot cannot be written to: leave out the @ and what follows it"))
		}
		if cp.from.point != nil {
			var err error
			if cp.options.Snapshot, err = snapshot.Find(ctx, c, cp.from.session, *cp.from.point, false); err != nil {
				return err
			}
		}
		cp.progress = output.StartProgress("copying " + args[0])
		defer cp.progress.Stop()
		cp.options.User, cp.options.OnProgress = user, cp.progress.Done.Store
		return cp.run(ctx)
	})
	cmd.Flags().StringVarP(&user, "user", "u", "", "read and write in the session as this user")
	return cmd
}

func (cp *copier) run(ctx context.Context) error {
	if cp.to.session == "" {
		return cp.download(ctx)
	}
	send := cp.betweenSessions
	if cp.from.session == "" {
		// A Ctrl-C also ends what feeds a pipe. It must end this process at once, or the part
		// that has come would be taken for the whole.
		if info, err := os.Stat(cp.from.path); cp.from.path == standardStream || err != nil || !info.Mode().IsRegular() && !info.IsDir() {
			return cp.upload(ctx)
		}
		send = cp.upload
	}
	ctx, stop := command.Interruptible(ctx) // So that the session frees a partial upload.
	defer stop()
	if err := send(ctx); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

func (cp *copier) upload(ctx context.Context) error {
	source := os.Stdin
	if cp.from.path != standardStream {
		var err error
		if source, err = os.Open(cp.from.path); err != nil {
			return err
		}
		defer source.Close()
	}
	info, err := source.Stat()
	if err != nil {
		return err
	}
	target, err := cp.remoteTarget(ctx, info.IsDir())
	if err != nil {
		return err
	}
	if info.IsDir() && source != os.Stdin {
		return cp.client.UploadDirectory(ctx, cp.to.session, target, cp.from.path, cp.options)
	}
	if info.Mode().IsRegular() && source != os.Stdin {
		cp.progress.Total.Store(uint64(info.Size()))
		cp.setModeIfNew(ctx, target, uint32(archive.UnixMode(info)&0o777))
	}
	return cp.client.Upload(ctx, cp.to.session, target, source, cp.options)
}

func (cp *copier) betweenSessions(ctx context.Context) error {
	source, err := cp.statSource(ctx)
	if err != nil {
		return err
	}
	target, err := cp.remoteTarget(ctx, isDirectory(source))
	if err != nil {
		return err
	}
	if cp.options.Archive = isDirectory(source); !cp.options.Archive {
		cp.setModeIfNew(ctx, target, uint32(permissions(source)))
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		w.CloseWithError(cp.client.Download(ctx, cp.from.session, cp.from.path, w,
			client.TransferOptions{User: cp.options.User, Archive: cp.options.Archive, Snapshot: cp.options.Snapshot}))
	}()
	return cp.client.Upload(ctx, cp.to.session, target, r, cp.options)
}

// setModeIfNew leaves an existing file its own mode, which may be what keeps it private.
func (cp *copier) setModeIfNew(ctx context.Context, target string, mode uint32) {
	if _, err := cp.stat(ctx, location{session: cp.to.session, path: target}, ""); err != nil {
		cp.options.Mode = &mode
	}
}

// remoteTarget is the path that the copy will have in its session.
func (cp *copier) remoteTarget(ctx context.Context, directory bool) (string, error) {
	existing, err := cp.stat(ctx, cp.to, "")
	if err != nil && status.Code(err) != codes.NotFound {
		return "", err
	}
	switch inside := isDirectory(existing) || !directory && strings.HasSuffix(cp.to.path, "/"); {
	case inside && cp.from == location{path: standardStream}:
		return "", fmt.Errorf("%s is a directory, and standard input has no name: add one to the path", cp.to.path)
	case inside && cp.from.name() != ".":
		return strings.TrimSuffix(cp.to.path, "/") + "/" + cp.from.name(), nil
	case !inside && directory && existing != nil:
		return "", errDirectoryOverFile(cp.to.path)
	}
	return cp.to.path, nil
}

func (cp *copier) statSource(ctx context.Context) (*coppicev1.FileInfo, error) {
	source, err := cp.stat(ctx, cp.from, cp.options.Snapshot)
	if !isDirectory(source) {
		cp.progress.Total.Store(source.GetSize())
	}
	return source, err
}

func (cp *copier) stat(ctx context.Context, p location, snapshot string) (*coppicev1.FileInfo, error) {
	response, err := cp.client.Files.StatFile(ctx, &coppicev1.StatFileRequest{
		Session: p.session, Location: client.Locate(p.path, cp.options.User), FollowLink: true, Snapshot: snapshot,
	})
	return response.GetFile(), err
}

func isDirectory(file *coppicev1.FileInfo) bool {
	return file.GetType() == coppicev1.FileType_FILE_TYPE_DIRECTORY
}

// permissions drops the set-id and sticky bits, which a guest must not be able to set on this
// machine.
func permissions(file *coppicev1.FileInfo) os.FileMode {
	return os.FileMode(file.GetMode()).Perm()
}

func errDirectoryOverFile(path string) error {
	return fmt.Errorf("%s is not a directory, so a directory cannot be copied onto it: remove it or choose another name", path)
}
