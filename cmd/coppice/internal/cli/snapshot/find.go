package snapshot

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// findByTime finds the newest snapshot that is not after a written time, and tells the user
// which it is.
func findByTime(ctx context.Context, c *client.Client, session, text string, fullOnly bool) (string, error) {
	now := time.Now()
	when, ok := cliflag.ParseTime(text, now, true)
	if !ok {
		return "", fmt.Errorf("%q is not a time: write one such as '10m ago', 14:05, '2030-01-31 14:05' or 2030-01-31T14:05:00Z", text)
	}
	if when.First.After(now) {
		return "", fmt.Errorf("%s is still to come: name a time that has passed", when.First.Format(time.RFC3339))
	}
	// Times are shown truncated to the second, so a copied time is slightly before its snapshot.
	response, err := command.Call(ctx, "looking for a snapshot", c.Snapshots.FindSnapshot,
		&coppicev1.FindSnapshotRequest{Session: session, Time: timestamppb.New(when.Last), FullOnly: fullOnly})
	if err != nil {
		return "", err
	}
	s := response.GetSnapshot()
	age := max(0, now.Sub(s.GetCreateTime().AsTime())).Round(time.Second)
	output.Warn("using the %s snapshot %s of %s (%s ago)", output.Word(s.GetKind()), s.GetId(), output.Time(s.GetCreateTime()), output.Duration(age))
	return s.GetId(), nil
}

// Find returns the id of a snapshot, given its id, its name or a time. If the text is both a
// name and a time, as 2030-01-31 may be, the name wins.
func Find(ctx context.Context, c *client.Client, session, text string, fullOnly bool) (string, error) {
	if text == "" {
		return "", errors.New("a point is empty: write a snapshot's id or name, or a time")
	}
	if strings.ContainsAny(text, " :") {
		return findByTime(ctx, c, session, text, fullOnly)
	}
	response, err := command.Call(ctx, "looking for a snapshot", c.Snapshots.GetSnapshot, &coppicev1.GetSnapshotRequest{Session: session, Snapshot: text})
	if _, isTime := cliflag.ParseTime(text, time.Now(), true); isTime && status.Code(err) == codes.NotFound {
		return findByTime(ctx, c, session, text, fullOnly)
	}
	if err == nil && fullOnly && !hasMemory(response.GetSnapshot()) {
		return "", fmt.Errorf("the snapshot %s holds no memory: leave out --full, or name a time", text)
	}
	return response.GetSnapshot().GetId(), err
}

func hasMemory(s *coppicev1.Snapshot) bool {
	return s.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
}
