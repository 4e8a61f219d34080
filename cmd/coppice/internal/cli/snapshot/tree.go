package snapshot

import (
	"context"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// sessionHistory is one session of a family of forks, with its snapshots newest first.
type sessionHistory struct {
	session   *coppicev1.Session
	snapshots []*coppicev1.Snapshot
}

func treeCommand() *cobra.Command {
	var out output.Format
	var all bool
	cmd := &cobra.Command{
		Use: "tree ID", Short: "Draw a session's family, with its forks and rollbacks", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			waiting := output.StartProgress("reading the history of " + args[0])
			family, err := readFamily(ctx, c, args[0])
			waiting.Stop()
			if err != nil {
				return err
			}
			if out.JSON {
				return printFamily(family)
			}
			for _, line := range drawFamily(family, all) {
				if err := output.PrintLine(line); err != nil {
					return err
				}
			}
			return nil
		}),
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, allTicksUsage)
	return out.AddFlags(cmd)
}

// printFamily prints flat lists, because a long history would be nested too deeply for jq.
func printFamily(family []sessionHistory) error {
	sessions, snapshots := []any{}, []any{}
	for _, r := range family {
		sessions = append(sessions, output.JSONValue(r.session.ProtoReflect()))
		for _, s := range r.snapshots {
			snapshots = append(snapshots, output.JSONValue(s.ProtoReflect()))
		}
	}
	return output.PrintJSON(map[string]any{"sessions": sessions, "snapshots": snapshots})
}

// readFamily returns the oldest living ancestor, and then each fork after its parent.
func readFamily(ctx context.Context, c *client.Client, session string) ([]sessionHistory, error) {
	oldest, err := oldestAncestor(ctx, c, session)
	if err != nil {
		return nil, err
	}
	var family []sessionHistory
	for queue := []string{oldest}; len(queue) > 0; queue = queue[1:] {
		r, err := readHistory(ctx, c, queue[0])
		if status.Code(err) == codes.NotFound && len(family) > 0 {
			continue // deleted meanwhile
		} else if err != nil {
			return nil, err
		}
		family = append(family, r)
		for fork, err := range c.ListSessions(ctx, &coppicev1.ListSessionsRequest{ParentSessionId: queue[0], PageSize: 1000}) {
			if err != nil {
				return nil, err
			}
			queue = append(queue, fork.GetId())
		}
	}
	return family, nil
}

func oldestAncestor(ctx context.Context, c *client.Client, session string) (oldest string, err error) {
	for {
		response, err := c.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: session})
		if status.Code(err) == codes.NotFound && oldest != "" {
			return oldest, nil
		} else if err != nil {
			return "", err
		}
		if oldest, session = response.GetSession().GetId(), response.GetSession().GetParentSessionId(); session == "" {
			return oldest, nil
		}
	}
}

// readHistory reads again if a snapshot was taken between its two calls.
func readHistory(ctx context.Context, c *client.Client, session string) (r sessionHistory, err error) {
	for range 3 {
		if r.snapshots, err = listSnapshots(ctx, c, session); err != nil {
			return r, err
		}
		response, err := c.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: session})
		if err != nil {
			return r, err
		}
		r.session = response.GetSession()
		head := r.session.GetHeadSnapshotId()
		if head == "" || slices.ContainsFunc(r.snapshots, func(s *coppicev1.Snapshot) bool { return s.GetId() == head }) {
			break
		}
	}
	return r, nil
}
