package api

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

type sessionService struct {
	coppicev1.UnimplementedSessionServiceServer
	*Backend
}

func (s sessionService) CreateSession(ctx context.Context, req *coppicev1.CreateSessionRequest) (*coppicev1.CreateSessionResponse, error) {
	if err := auth.ScopeNewSession(caller(ctx), req); err != nil {
		return nil, err
	}
	if err := s.auth.LimitCreates(ctx, organisation(ctx), 1); err != nil {
		return nil, err
	}
	created, err := s.Sessions.Create(ctx, organisation(ctx), approvals.ActorKeyID(caller(ctx)), req)
	if err != nil {
		return nil, err
	}
	if created.Record.GetLease().GetAwaitingReady() {
		if created, err = s.completeCreate(ctx, created); err != nil {
			return nil, err
		}
	}
	return &coppicev1.CreateSessionResponse{Session: created.Session}, nil
}

// completeCreate returns a new session once it passes its ready check. If the check fails, it
// deletes the session.
func (s sessionService) completeCreate(ctx context.Context, session *store.Session) (ready *store.Session, _ error) {
	s.Sessions.KeepAlive(ctx, session)
	err := s.guests.AwaitReady(ctx, caller(ctx), session)
	if err == nil {
		ready, err = s.Sessions.MarkReady(ctx, session)
	}
	switch code := status.Code(err); {
	case err == nil || ctx.Err() != nil || code == codes.Unavailable:
		// The session is kept. An interrupted caller may retry before its lease expires.
	case code == codes.NotFound:
		err = status.Errorf(codes.Aborted, "session %s was deleted before it was ready", session.GetId())
	default:
		s.Sessions.UndoCreate(session, err)
	}
	return ready, err
}

func (s sessionService) KeepSessionAlive(req *coppicev1.KeepSessionAliveRequest, stream grpc.ServerStreamingServer[coppicev1.KeepSessionAliveResponse]) error {
	ctx := stream.Context()
	session, err := requireSession(ctx, req.GetSession())
	if err != nil {
		return err
	}
	if !session.Record.GetLease().GetEphemeral() {
		return status.Errorf(codes.FailedPrecondition, "session %s is not ephemeral, so it does not need to be kept alive", session.GetId())
	}
	s.Sessions.KeepAlive(ctx, session)
	if err := stream.Send(&coppicev1.KeepSessionAliveResponse{}); err != nil {
		return err
	}
	return s.Store.Until(ctx, session.GetOrganisation(), session.GetId(), func() (bool, error) {
		_, err := s.Store.Session(ctx, session.GetOrganisation(), session.GetId())
		return false, err
	})
}

func (s sessionService) GetSession(ctx context.Context, req *coppicev1.GetSessionRequest) (*coppicev1.GetSessionResponse, error) {
	session, err := requireSession(ctx, req.GetSession())
	if err != nil {
		return nil, err
	}
	if req.GetLive() {
		session.Activity = s.Sessions.Activity(ctx, session)
	}
	return &coppicev1.GetSessionResponse{Session: session.Session}, nil
}

func (s sessionService) GetSessionUsage(ctx context.Context, req *coppicev1.GetSessionUsageRequest) (*coppicev1.GetSessionUsageResponse, error) {
	session, err := requireSession(ctx, req.GetSession())
	if err != nil {
		return nil, err
	}
	if session.GetState() != coppicev1.SessionState_SESSION_STATE_RUNNING {
		return nil, status.Errorf(codes.FailedPrecondition, "session %s is not running", session.GetId())
	}
	used, err := s.guests.Usage(ctx, guestCall(ctx), session.GetId())
	return &coppicev1.GetSessionUsageResponse{
		Cpus: s.Sessions.Activity(ctx, session).GetCpus(), MemoryBytes: used.GetMemoryBytes(), CacheBytes: used.GetCacheBytes(), DiskBytes: used.GetDiskBytes(),
	}, err
}

func (s sessionService) ListSessions(ctx context.Context, req *coppicev1.ListSessionsRequest) (*coppicev1.ListSessionsResponse, error) {
	c := caller(ctx)
	if c.GetRole() == coppicev1.Role_ROLE_PLATFORM {
		page, next, err := s.Store.ListAllSessions(ctx, req, pageSize(req))
		return &coppicev1.ListSessionsResponse{Sessions: page, NextPageToken: next}, err
	}
	if c.GetSessionId() != "" {
		// A session token gets no page tokens, which would reveal that other sessions exist.
		own, err := s.Store.Sessions(ctx, c.GetOrganisation(), []string{c.GetSessionId()})
		if session := own[c.GetSessionId()]; session != nil && session.Matches(req) {
			return &coppicev1.ListSessionsResponse{Sessions: []*coppicev1.Session{session.Session}}, nil
		}
		return &coppicev1.ListSessionsResponse{}, err
	}
	if req.Project = cmp.Or(req.GetProject(), c.GetProject()); auth.IsScoped(c) && req.GetProject() != c.GetProject() {
		return &coppicev1.ListSessionsResponse{}, nil
	}
	page, next, err := s.Store.ListSessions(ctx, c.GetOrganisation(), req, pageSize(req))
	return &coppicev1.ListSessionsResponse{Sessions: page, NextPageToken: next}, err
}

func (s sessionService) UpdateSession(ctx context.Context, req *coppicev1.UpdateSessionRequest) (*coppicev1.UpdateSessionResponse, error) {
	// The edge uses the platform key to restart an E2B sandbox's timeout when it wakes the sandbox.
	if caller(ctx).GetRole() == coppicev1.Role_ROLE_PLATFORM && slices.ContainsFunc(req.GetUpdateMask().GetPaths(), func(path string) bool {
		return path != "suspend_time" && path != "delete_time" && path != "annotations"
	}) {
		return nil, status.Error(codes.PermissionDenied, "the platform key may change only a session's deadlines and annotations")
	}
	return s.Sessions.Update(ctx, organisation(ctx), req)
}

func (s sessionService) DeleteSession(ctx context.Context, req *coppicev1.DeleteSessionRequest) (*coppicev1.DeleteSessionResponse, error) {
	return &coppicev1.DeleteSessionResponse{}, s.Sessions.Delete(ctx, organisation(ctx), req)
}

func (s sessionService) PauseSession(ctx context.Context, req *coppicev1.PauseSessionRequest) (*coppicev1.PauseSessionResponse, error) {
	session, err := s.Sessions.Pause(ctx, organisation(ctx), req)
	return &coppicev1.PauseSessionResponse{Session: session}, err
}

func (s sessionService) ResumeSession(ctx context.Context, req *coppicev1.ResumeSessionRequest) (*coppicev1.ResumeSessionResponse, error) {
	session, err := s.Sessions.Resume(ctx, organisation(ctx), req)
	return &coppicev1.ResumeSessionResponse{Session: session}, err
}

func (s sessionService) SuspendSession(ctx context.Context, req *coppicev1.SuspendSessionRequest) (*coppicev1.SuspendSessionResponse, error) {
	session, err := s.Sessions.Suspend(ctx, organisation(ctx), req)
	return &coppicev1.SuspendSessionResponse{Session: session}, err
}

func (s sessionService) RestoreSession(ctx context.Context, req *coppicev1.RestoreSessionRequest) (*coppicev1.RestoreSessionResponse, error) {
	session, err := s.Sessions.Restore(ctx, organisation(ctx), req)
	return &coppicev1.RestoreSessionResponse{Session: session}, err
}

func (s sessionService) RollbackSession(ctx context.Context, req *coppicev1.RollbackSessionRequest) (*coppicev1.RollbackSessionResponse, error) {
	return s.Sessions.Rollback(ctx, organisation(ctx), req)
}

func (s sessionService) UndoCommand(ctx context.Context, req *coppicev1.UndoCommandRequest) (*coppicev1.UndoCommandResponse, error) {
	return s.Sessions.Undo(ctx, organisation(ctx), req)
}

func (s sessionService) ForkSession(ctx context.Context, req *coppicev1.ForkSessionRequest) (*coppicev1.ForkSessionResponse, error) {
	if err := s.auth.LimitCreates(ctx, organisation(ctx), max(req.GetCount(), 1)); err != nil {
		return nil, err
	}
	return s.Sessions.Fork(ctx, organisation(ctx), approvals.ActorKeyID(caller(ctx)), req)
}
