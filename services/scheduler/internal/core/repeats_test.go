package core

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func TestARepeatedCreateIsAnsweredFromItsReceipt(t *testing.T) {
	for _, name := range []string{"", "named"} {
		r := newRig(t)
		request := &coppicev1.CreateSessionRequest{RequestId: "create", Name: name}
		require.Equal(t, r.create(request), r.create(request))
		_, err := r.Sessions.Create(t.Context(), org, "", &coppicev1.CreateSessionRequest{RequestId: "create", Name: "other"})
		require.Equal(t, codes.InvalidArgument, status.Code(err))
		require.Len(t, r.node.states(), 1)
	}
}

func TestACreateSeesWhatAnotherSchedulerDidToItsTemplate(t *testing.T) {
	r := newRig(t)
	source, first := r.newTemplateSource(), r.Core
	db, err := store.Open(r.redis)
	require.NoError(t, err)
	r.start(db)
	create := func() (*store.Session, error) {
		return first.Sessions.Create(t.Context(), org, "", &coppicev1.CreateSessionRequest{Template: "app"})
	}
	for _, version := range []string{"1", "2"} {
		_, err := source.tryBuild(&coppicev1.TemplateSpec{Name: "app", Defaults: &coppicev1.TemplateDefaults{Env: map[string]string{"VERSION": version}}})
		require.NoError(t, err)
		for range 2 {
			session, err := create()
			require.NoError(t, err)
			require.Equal(t, version, session.Record.GetTemplate().GetEnv()["VERSION"])
		}
	}
	r.deleteTemplate("app")
	_, err = create()
	require.Equal(t, codes.NotFound, status.Code(err))
}

func TestAForkFromASnapshotCanBeRepeated(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	_, err := r.Sessions.Snapshot(t.Context(), org, &coppicev1.CreateSnapshotRequest{RequestId: "taken", Session: id, Name: "first"})
	require.NoError(t, err)
	fork := func(requestID string, count uint32) (string, error) {
		point := &coppicev1.ForkSessionRequest_Snapshot{Snapshot: "first"}
		forked, err := r.Sessions.Fork(t.Context(), org, "", &coppicev1.ForkSessionRequest{RequestId: requestID, Session: id, Point: point, Count: count})
		if err != nil {
			return "", err
		}
		require.Equal(t, coppicev1.SessionState_SESSION_STATE_RUNNING, forked.GetSessions()[0].GetState())
		return forked.GetSessions()[0].GetId(), nil
	}

	// A failure frees the request's id.
	r.node.onCall("StartSandbox", 1, func() error { return errInjected })
	_, err = fork("fork", 2)
	require.Equal(t, codes.DataLoss, status.Code(err))
	child, err := fork("fork", 1)
	require.NoError(t, err)
	require.NotNil(t, r.history(id)[0].GetUseTime(), "the snapshot is protected from pruning")

	serial := r.read(id).Record.GetSerial()
	_, err = fork("another", 1)
	require.NoError(t, err)
	require.Equal(t, serial, r.read(id).Record.GetSerial(), "only the first fork writes the parent")

	for _, used := range []string{"fork", "taken", "fork", "taken"} {
		_, err = fork(used, 2)
		require.Equal(t, codes.InvalidArgument, status.Code(err))
	}
	require.Equal(t, codes.InvalidArgument, status.Code(r.Sessions.Delete(t.Context(), org, &coppicev1.DeleteSessionRequest{RequestId: "fork", Session: id})))

	require.NoError(t, r.Sessions.Delete(t.Context(), org, &coppicev1.DeleteSessionRequest{Session: id}))
	again, err := fork("fork", 1)
	require.NoError(t, err)
	require.Equal(t, child, again)
}
