package snapshots

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/timestamppb"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func TestOnlyASuspendedSessionsPruneIntervalIsUnlimited(t *testing.T) {
	now := time.Now()
	history := retention.History{{Snapshot: &coppicev1.Snapshot{Id: "kept", CreateTime: timestamppb.New(now.Add(-1000 * time.Hour))}}}
	for current, wait := range map[state.State]time.Duration{state.Running: time.Hour, state.Suspended: 100 * time.Hour} {
		session := store.NewSession(&recordv1.Session{Session: &coppicev1.Session{State: current}})
		assert.WithinDuration(t, now.Add(wait), nextPrune(session, history, now).AsTime(), time.Second, current)
	}
}
