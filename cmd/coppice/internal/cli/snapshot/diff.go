package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// differ carries out one `diff`.
type differ struct {
	client  *client.Client
	out     output.Format
	session string
	// patches shows what has changed in each file, and not only its name.
	patches bool
	// records is what --json will print.
	records []any
}

func diffCommand() *cobra.Command {
	d := differ{records: []any{}}
	var namesOnly bool
	cmd := &cobra.Command{
		Use: "diff ID POINT [POINT] [[--] PATH...]", Short: "List the files that differ between two points, or show how", Args: command.Args(2, command.Unlimited),
		Long: "List the files that were added, changed and removed between two points, or between one and now.\n" +
			"A point is a snapshot's id or name, or a time. With a path, show the text diff of what is under it.\n" +
			"A path starts at the user's home unless it is absolute. One without a slash needs the --.",
		Example: "  coppice diff box '10m ago'\n  coppice diff box before after /etc\n  coppice diff box before -- notes.txt",
	}
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) (err error) {
		points, paths := splitPaths(args, cmd.ArgsLenAtDash())
		if len(points) < 1 || len(points) > 2 {
			return command.UsageError(cmd, errors.New("name one point or two, before any path"))
		}
		d.client, d.session, d.patches = c, args[0], len(paths) > 0 && !namesOnly
		request := &coppicev1.DiffFilesRequest{Session: d.session}
		for i, field := range []*string{&request.FromSnapshot, &request.ToSnapshot}[:len(points)] {
			if *field, err = Find(ctx, c, d.session, points[i], false); err != nil {
				return err
			}
		}
		return d.run(ctx, request, paths)
	})
	cmd.Flags().BoolVar(&namesOnly, "list", false, "with a path, list the files and show no text")
	return d.out.AddFlags(cmd)
}

// splitPaths divides the arguments after the session. dash is the position of a --, or -1.
func splitPaths(args []string, dash int) (points, paths []string) {
	const maxPoints = 2
	at := 1
	for at < len(args) && at != dash && at <= maxPoints && !strings.ContainsAny(args[at], "/~") && args[at] != "." {
		at++
	}
	return args[1:at], args[at:]
}

func (d *differ) run(ctx context.Context, request *coppicev1.DiffFilesRequest, paths []string) error {
	waiting := output.StartProgress("comparing")
	defer waiting.Stop()
	if len(paths) == 0 {
		paths = []string{"/"}
	}
	for _, path := range paths {
		request.Location = client.Locate(path, "")
		err := d.client.Diff(ctx, request, func(page *coppicev1.DiffFilesResponse) error {
			waiting.Stop()
			request.ToSnapshot = page.GetToSnapshotId()
			for _, change := range page.GetChanges() {
				if err := d.show(ctx, page, change); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	if waiting.Stop(); d.out.JSON {
		return output.PrintJSON(d.records)
	}
	return nil
}

func (d *differ) show(ctx context.Context, page *coppicev1.DiffFilesResponse, change *coppicev1.FileChange) (err error) {
	var text string
	if d.patches {
		if text, err = d.patch(ctx, page, change); err != nil {
			return err
		}
	}
	switch {
	case d.out.JSON:
		object := output.JSONValue(change.ProtoReflect()).(map[string]any)
		object["patch"] = text
		d.records = append(d.records, object)
		return nil
	case text == "":
		return output.PrintLine(summary(change))
	case term.IsTerminal(int(os.Stdout.Fd())):
		text = output.Escape(text, "\n\t")
	}
	_, err = fmt.Print(text)
	return err
}

// summary is a change on one line, with a slash after a directory.
func summary(change *coppicev1.FileChange) string {
	path := change.GetPath()
	if cmp.Or(change.GetAfter(), change.GetBefore()).GetType() == coppicev1.FileType_FILE_TYPE_DIRECTORY {
		path = strings.TrimSuffix(path, "/") + "/"
	}
	return fmt.Sprintf("%-7s %s", output.Word(change.GetKind()), path)
}
