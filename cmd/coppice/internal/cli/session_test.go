package cli

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (f *fake) GetSession(context.Context, *coppicev1.GetSessionRequest) (*coppicev1.GetSessionResponse, error) {
	return &coppicev1.GetSessionResponse{Session: &coppicev1.Session{
		Id: "s1", Size: fakeSession.GetSize(), SnapshotProblem: "the disk is full" + hostile,
		SnapshotSchedule: &coppicev1.SnapshotSchedule{FullInterval: durationpb.New(time.Minute)},
		Activity: &coppicev1.Activity{
			AwakeReasons: []coppicev1.AwakeReason{coppicev1.AwakeReason_AWAKE_REASON_CPU, coppicev1.AwakeReason_AWAKE_REASON_CLIENT},
			FullInterval: durationpb.New(150 * time.Second), LastPause: durationpb.New(3 * time.Second),
		},
	}}, nil
}

func TestInspectExplainsActivityAndSchedule(t *testing.T) {
	stdout := newFake(t).run("inspect s1").stdout
	assert.Contains(t, stdout, "kept awake by CPU work and an attached client")
	assert.Contains(t, stdout, "every 2m30s rather than every 1m, to stay within the pause budget; the last paused it for 3s")
	assert.Contains(t, stdout, `the disk is full\x1b`)
}

func TestNeverDiffersFromTheDefault(t *testing.T) {
	f := newFake(t)
	f.run("create --disk-every never --pause-budget 0.5% --idle-suspend 2d")
	request := await[*coppicev1.CreateSessionRequest](f)
	assert.NotNil(t, request.GetSnapshotSchedule().GetDiskInterval())
	assert.Zero(t, request.GetSnapshotSchedule().GetDiskInterval().AsDuration())
	assert.Nil(t, request.GetSnapshotSchedule().GetFullInterval())
	assert.InDelta(t, 0.005, request.GetSnapshotSchedule().GetPauseBudget(), 1e-9)
	assert.Equal(t, 2*cliflag.Day, request.GetIdlePolicy().GetSuspendAfter().AsDuration())
}

func TestUpdateNamesOnlyWhatWasGiven(t *testing.T) {
	f := newFake(t)
	f.run("update s1 --undo=false --delete-at never --full-every 5m --memory 8GiB")
	assert.ElementsMatch(t, []string{"undo", "delete_time", "snapshot_schedule.full_interval", "size.memory_bytes"},
		await[*coppicev1.UpdateSessionRequest](f).GetUpdateMask().GetPaths())
}
