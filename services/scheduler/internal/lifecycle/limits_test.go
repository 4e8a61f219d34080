package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheLimitsOfANewSession(t *testing.T) {
	r := newRig(t)
	create := func(req *coppicev1.CreateSessionRequest) error {
		_, err := r.Create(t.Context(), org, req)
		return err
	}
	sized := func(cpus uint32, memory uint64) error {
		return create(&coppicev1.CreateSessionRequest{Size: &coppicev1.Size{Cpus: cpus, MemoryBytes: memory}})
	}
	assert.ErrorContains(t, sized(1, 127*units.MiB), "at least 128MiB")
	assert.ErrorContains(t, sized(1, 1<<40+1), "ask for at most")
	assert.ErrorContains(t, sized(9, 128*units.MiB), "at most 8 CPUs")
	assert.NoError(t, sized(8, 128*units.MiB))
	assert.NoError(t, sized(1, 1<<40))

	// A variable counts with its name and its equals sign.
	withVariables := func(sizes ...int) error {
		env := map[string]string{}
		for i, size := range sizes {
			env[fmt.Sprint(i)] = strings.Repeat("x", size-2)
		}
		return create(&coppicev1.CreateSessionRequest{Env: env})
	}
	assert.NoError(t, withVariables(128*units.KiB-1, 128*units.KiB-1, 2))
	assert.ErrorContains(t, withVariables(128*units.KiB-1, 128*units.KiB-1, 3), "256 KiB")
	assert.ErrorContains(t, withVariables(128*units.KiB), "128 KiB")
}

func TestTheLimitsOfIntervals(t *testing.T) {
	const day = 24 * time.Hour
	schedule, idle := &coppicev1.SnapshotSchedule{}, &coppicev1.IdlePolicy{}
	check := func() error {
		return settle(&coppicev1.Session{SnapshotSchedule: schedule, IdlePolicy: idle}, config.Default().Scheduler)
	}
	for field, most := range map[**durationpb.Duration]time.Duration{
		&schedule.DiskInterval: day, &schedule.FullInterval: day, &schedule.UploadInterval: day, &idle.PauseAfter: 365 * day, &idle.SuspendAfter: 365 * day,
	} {
		for _, period := range []time.Duration{time.Second - 1, most + 1} {
			*field = durationpb.New(period)
			assert.ErrorContains(t, check(), "from a second to")
		}
		for _, period := range []time.Duration{time.Second, most} {
			*field = durationpb.New(period)
			assert.NoError(t, check())
		}
	}
	for budget, fits := range map[float64]bool{0.00099: false, 0.001: true, 1: true, 1.001: false} {
		schedule.PauseBudget = &budget
		assert.Equal(t, fits, check() == nil, budget)
	}
}

func TestTheLimitOfSnapshots(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	txn := r.store.Begin(org)
	for range 9999 {
		txn.PutSnapshot(&recordv1.Snapshot{Snapshot: &coppicev1.Snapshot{
			Id: ids.Snapshot.New(), SessionId: id, CreateTime: timestamppb.Now(), Cause: coppicev1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST,
		}})
	}
	require.NoError(t, txn.Commit(t.Context()))
	_, err := r.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id})
	require.NoError(t, err)
	_, err = r.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id})
	assert.ErrorContains(t, err, "has 10000 snapshots")
}

func TestTheLimitOfATemplatesNames(t *testing.T) {
	r := newRig(t)
	keeper, err := r.newKeeper(t.Context(), org, &coppicev1.TemplateSpec{Name: "t"}, nil, nil, "")
	require.NoError(t, err)
	for i := range 100 {
		require.NoError(t, r.planName(t.Context(), r.newPlan(org), keeper, fmt.Sprint(i)))
	}
	assert.ErrorContains(t, r.planName(t.Context(), r.newPlan(org), keeper, "more"), "has 100 names")
}

func TestTheLimitOfAncestors(t *testing.T) {
	r := newRig(t)
	line := []string{r.create(&coppicev1.CreateSessionRequest{})}
	for range 65 {
		forked, err := r.Fork(t.Context(), org, &coppicev1.ForkSessionRequest{Session: line[0]})
		require.NoError(t, err)
		line = slices.Insert(line, 0, forked.GetSessions()[0].GetId())
		r.report()
	}
	assert.Equal(t, line[2:], Subject(r.read(line[1])).GetAncestors(), "the 64th reaches the first")
	assert.Equal(t, line[1:65], Subject(r.read(line[0])).GetAncestors())
}

func TestTheLimitOfDrivers(t *testing.T) {
	var keys, drivers []string
	drive := func() {
		keys = append(keys, fmt.Sprint(len(keys)))
		drivers = withDriver(WithDriver(t.Context(), keys[len(keys)-1]), drivers)
	}
	for range 256 {
		drive()
	}
	assert.Equal(t, keys, drivers)
	drive()
	assert.Equal(t, slices.Concat(keys[:1], keys[2:]), drivers)
}

func TestTheLimitOfAnOperation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lasting := func(d time.Duration) error {
			wait := step{"wait", func(_ *run, ctx context.Context) error { return rpc.Sleep(ctx, d) }}
			return (&run{transition: transition{steps: []step{wait}}, op: &recordv1.Operation{Kind: opSnapshot}}).forward(t.Context())
		}
		assert.NoError(t, lasting(time.Hour-time.Second))
		assert.ErrorContains(t, lasting(time.Hour+time.Second), "deadline exceeded")
	})
}
