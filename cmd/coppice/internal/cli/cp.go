package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// standardStream stands for standard input or output.
const standardStream = "-"

// place is one side of a copy. A local one has no session, and one in a session's
// past has a point.
type place struct {
	session, path string
	point         *string
}

// clockTime is a point that has colons of its own, before a path.
var clockTime = regexp.MustCompile(`(?is)^((?:[\d-]{10}[T ])?\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?):(.*)$`)

func parsePlace(arg string) place {
	head, rest, found := strings.Cut(arg, ":")
	session, point, past := strings.Cut(head, "@")
	if !found || session == "" || strings.Contains(head, "/") {
		return place{path: arg}
	}
	if !past {
		return place{session: session, path: cmp.Or(rest, "~")}
	}
	if parts := clockTime.FindStringSubmatch(point + ":" + rest); parts != nil {
		point, rest = parts[1], parts[2]
	}
	return place{session: session, path: cmp.Or(rest, "~"), point: &point}
}

// name is what the place is called once it is inside another directory: "." if
// only its content is meant. It never comes from the guest.
func (p place) name() string {
	switch name := path.Base(p.path); {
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
	from, to place
	options  client.TransferOptions
	progress *progress
}

func cpCommand() *cobra.Command {
	var user string
	command := &cobra.Command{
		Use: "cp SRC DST", Short: "Copy a file or folder into or out of a session", Args: arguments(2, 2),
		Long: "Copy a file or folder as `cp -r` does. Either side may be ID:PATH, where PATH starts at\n" +
			"the user's home unless it is absolute. Write a local name that has a colon as ./a:b.\n" +
			"`-` is standard input or output, on which a folder comes as a tar archive.\n" +
			"A source written ID@POINT:PATH is read from a snapshot, or from a time such as '10m ago'.",
		Example: "  coppice cp ./project box:\n  coppice cp ./project/. box:/srv/app\n  coppice cp box:report.pdf .\n  coppice cp box@before:notes.txt box:",
	}
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) error {
		cp := copier{client: c, from: parsePlace(args[0]), to: parsePlace(args[1])}
		if cp.from.session == "" && cp.to.session == "" {
			return usageError(command, errors.New("neither side is in a session: write one as ID:PATH"))
		}
		if cp.from.path == "" || cp.to.path == "" {
			return usageError(command, errors.New("a path is empty"))
		}
		if cp.to.point != nil {
			return usageError(command, errors.New("a snapshot cannot be written to: leave out the @ and what follows it"))
		}
		if cp.from.point != nil {
			var err error
			if cp.options.Snapshot, err = snapshotAt(ctx, c, cp.from.session, *cp.from.point, false); err != nil {
				return err
			}
		}
		cp.progress = startProgress("copying " + args[0])
		defer cp.progress.stop()
		cp.options.User, cp.options.OnProgress = user, cp.progress.done.Store
		switch {
		case cp.from.session == "":
			return cp.upload(ctx)
		case cp.to.session == "":
			return cp.download(ctx)
		}
		return cp.betweenSessions(ctx)
	})
	command.Flags().StringVarP(&user, "user", "u", "", "read and write in the session as this user")
	return command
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
		cp.progress.total.Store(uint64(info.Size()))
		cp.options.Mode = proto.Uint32(uint32(info.Mode().Perm()))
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
		cp.options.Mode = proto.Uint32(uint32(permissions(source)))
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		w.CloseWithError(cp.client.Download(ctx, cp.from.session, cp.from.path, w,
			client.TransferOptions{User: cp.options.User, Archive: cp.options.Archive, Snapshot: cp.options.Snapshot}))
	}()
	return cp.client.Upload(ctx, cp.to.session, target, r, cp.options)
}

// remoteTarget is the path that the copy will have in its session.
func (cp *copier) remoteTarget(ctx context.Context, directory bool) (string, error) {
	existing, err := cp.stat(ctx, cp.to, "")
	if err != nil && status.Code(err) != codes.NotFound {
		return "", err
	}
	switch inside := isDirectory(existing) || !directory && strings.HasSuffix(cp.to.path, "/"); {
	case inside && cp.from == place{path: standardStream}:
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
		cp.progress.total.Store(source.GetSize())
	}
	return source, err
}

func (cp *copier) stat(ctx context.Context, p place, snapshot string) (*coppicev1.FileInfo, error) {
	response, err := cp.client.Files.StatFile(ctx, &coppicev1.StatFileRequest{
		Session: p.session, Location: client.Locate(p.path, cp.options.User), FollowLink: true, Snapshot: snapshot,
	})
	return response.GetFile(), err
}

func isDirectory(file *coppicev1.FileInfo) bool {
	return file.GetType() == coppicev1.FileType_FILE_TYPE_DIRECTORY
}

// permissions leaves out set-user-id and its kin, which a guest may not hand out.
func permissions(file *coppicev1.FileInfo) os.FileMode {
	return os.FileMode(file.GetMode()).Perm()
}

func errDirectoryOverFile(path string) error {
	return fmt.Errorf("%s is not a directory, so a directory cannot be copied onto it: remove it or choose another name", path)
}
