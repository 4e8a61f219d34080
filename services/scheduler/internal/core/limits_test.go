package core

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
)

func TestTheLimitsOfANewSession(t *testing.T) {
	r := newRig(t)
	create := func(req *coppicev1.CreateSessionRequest) error {
		_, err := r.Sessions.Create(t.Context(), org, "", req)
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
	_, err := r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id})
	require.NoError(t, err)
	_, err = r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id})
	assert.ErrorContains(t, err, "has 10000 snapshots")
}

func TestTheLimitOfAncestors(t *testing.T) {
	r := newRig(t)
	line := []string{r.create(&coppicev1.CreateSessionRequest{})}
	for range 65 {
		forked, err := r.Sessions.Fork(t.Context(), org, "", &coppicev1.ForkSessionRequest{Session: line[0]})
		require.NoError(t, err)
		line = slices.Insert(line, 0, forked.GetSessions()[0].GetId())
		r.report()
	}
	assert.Equal(t, line[2:], policies.Subject(r.read(line[1])).GetAncestors(), "the 64th reaches the first")
	assert.Equal(t, line[1:65], policies.Subject(r.read(line[0])).GetAncestors())
}

func TestTheLimitOfATemplatesNames(t *testing.T) {
	r := newRig(t)
	r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "t0", Cold: true})
	tag := func(i int) error {
		_, err := r.Templates.Tag(t.Context(), org, &coppicev1.TagTemplateRequest{Template: "t0", Name: fmt.Sprint("t", i)})
		return err
	}
	for i := range 100 {
		require.NoError(t, tag(i))
	}
	assert.ErrorContains(t, tag(100), "has 100 names")
}
