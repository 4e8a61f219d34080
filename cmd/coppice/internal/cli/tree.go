package cli

import (
	"context"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// relative is one session of a family, with its snapshots newest first.
type relative struct {
	session   *coppicev1.Session
	snapshots []*coppicev1.Snapshot
}

func treeCommand() *cobra.Command {
	var out output
	var all bool
	command := &cobra.Command{
		Use: "tree ID", Short: "Draw a session's family, with its forks and rollbacks", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			waiting := startProgress("reading the history of " + args[0])
			family, err := readFamily(ctx, c, args[0])
			waiting.stop()
			if err != nil {
				return err
			}
			if out.json {
				return printFamily(family)
			}
			for _, line := range drawFamily(family, all) {
				if err := printLine(line); err != nil {
					return err
				}
			}
			return nil
		}),
	}
	command.Flags().BoolVarP(&all, "all", "a", false, allTicksUsage)
	return out.addFlags(command)
}

// printFamily prints flat lists: nested, a long history would be too deep for jq.
func printFamily(family []relative) error {
	sessions, snapshots := []any{}, []any{}
	for _, r := range family {
		sessions = append(sessions, plain(r.session.ProtoReflect()))
		for _, s := range r.snapshots {
			snapshots = append(snapshots, plain(s.ProtoReflect()))
		}
	}
	return printJSON(map[string]any{"sessions": sessions, "snapshots": snapshots}, jsonIndent)
}

// readFamily returns the oldest living ancestor, and then each fork after its parent.
func readFamily(ctx context.Context, c *client.Client, session string) ([]relative, error) {
	oldest, err := oldestAncestor(ctx, c, session)
	if err != nil {
		return nil, err
	}
	var family []relative
	for queue := []string{oldest}; len(queue) > 0; queue = queue[1:] {
		r, err := readRelative(ctx, c, queue[0])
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

// readRelative reads again if a tick has come between its two calls.
func readRelative(ctx context.Context, c *client.Client, session string) (r relative, err error) {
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
