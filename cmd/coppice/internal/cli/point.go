package cli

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
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// snapshotAtTime finds the newest kept point that is not after a written time,
// and tells the user which that is.
func snapshotAtTime(ctx context.Context, c *client.Client, session, text string, fullOnly bool) (string, error) {
	now := time.Now()
	when, ok := parseWhen(text, now, true)
	if !ok {
		return "", fmt.Errorf("%q is not a time: write one such as '10m ago', 14:05, '2030-01-31 14:05' or 2030-01-31T14:05:00Z", text)
	}
	if when.first.After(now) {
		return "", fmt.Errorf("%s is still to come: name a time that has passed", when.first.Format(time.RFC3339))
	}
	// Times are shown cut short, so one that was copied lies just before its snapshot.
	response, err := call(ctx, "looking for a snapshot", c.Snapshots.FindSnapshot,
		&coppicev1.FindSnapshotRequest{Session: session, Time: timestamppb.New(when.last), FullOnly: fullOnly})
	if err != nil {
		return "", err
	}
	s := response.GetSnapshot()
	age := max(0, now.Sub(s.GetCreateTime().AsTime())).Round(time.Second)
	warn("using the %s snapshot %s of %s (%s ago)", word(s.GetKind()), s.GetId(), formatTime(s.GetCreateTime()), formatSpan(age))
	return s.GetId(), nil
}

// snapshotAt finds a point by id, name or time. A name wins over a time that is
// written the same, as 2030-01-31 may be.
func snapshotAt(ctx context.Context, c *client.Client, session, text string, fullOnly bool) (string, error) {
	if text == "" {
		return "", errors.New("a point is empty: write a snapshot's id or name, or a time")
	}
	if strings.ContainsAny(text, " :") {
		return snapshotAtTime(ctx, c, session, text, fullOnly)
	}
	response, err := call(ctx, "looking for a snapshot", c.Snapshots.GetSnapshot, &coppicev1.GetSnapshotRequest{Session: session, Snapshot: text})
	if _, isTime := parseWhen(text, time.Now(), true); isTime && status.Code(err) == codes.NotFound {
		return snapshotAtTime(ctx, c, session, text, fullOnly)
	}
	if err == nil && fullOnly && !hasMemory(response.GetSnapshot()) {
		return "", fmt.Errorf("the snapshot %s holds no memory: leave out --full, or name a time", text)
	}
	return response.GetSnapshot().GetId(), err
}

func hasMemory(s *coppicev1.Snapshot) bool {
	return s.GetKind() == coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
}
