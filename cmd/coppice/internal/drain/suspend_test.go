package drain

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	stateRunning   = coppicev1.SessionState_SESSION_STATE_RUNNING
	stateRestoring = coppicev1.SessionState_SESSION_STATE_RESTORING
	stateSuspended = coppicev1.SessionState_SESSION_STATE_SUSPENDED
	stateFailed    = coppicev1.SessionState_SESSION_STATE_FAILED
)

// fakeSessions finishes a restore once the session has been listed. The session "full" cannot be
// suspended, and "busy" is woken again at once.
type fakeSessions struct {
	coppicev1.SessionServiceClient
	mu     sync.Mutex
	states map[string]coppicev1.SessionState
}

func (f *fakeSessions) ListSessions(context.Context, *coppicev1.ListSessionsRequest, ...grpc.CallOption) (*coppicev1.ListSessionsResponse, error) {
	var page coppicev1.ListSessionsResponse
	for id, state := range f.states {
		page.Sessions = append(page.Sessions, &coppicev1.Session{Id: id, State: state})
		if state == stateRestoring {
			f.states[id] = stateRunning
		}
	}
	return &page, nil
}

func (f *fakeSessions) SuspendSession(_ context.Context, req *coppicev1.SuspendSessionRequest, _ ...grpc.CallOption) (*coppicev1.SuspendSessionResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch id := req.GetSession(); id {
	case "full":
		return nil, status.Error(codes.ResourceExhausted, "the disk is full")
	case "busy":
	default:
		f.states[id] = stateSuspended
	}
	return &coppicev1.SuspendSessionResponse{}, nil
}

func TestSuspendAllSavesWhatItCanAndNamesTheRest(t *testing.T) {
	sessions := &fakeSessions{states: map[string]coppicev1.SessionState{
		"paused": coppicev1.SessionState_SESSION_STATE_PAUSED, "late": stateRestoring, "failed": stateFailed,
		"full": stateRunning, "busy": stateRunning,
	}}
	err := suspendAll(t.Context(), &client.Client{Sessions: sessions}, t.Logf)
	require.EqualError(t, err, "session busy could not be suspended: a client keeps waking it\n"+
		"session full could not be suspended: the disk is full")
	require.Equal(t, map[string]coppicev1.SessionState{
		"paused": stateSuspended, "late": stateSuspended, "failed": stateFailed, "full": stateRunning, "busy": stateRunning,
	}, sessions.states)
}
