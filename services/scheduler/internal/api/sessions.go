package api

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type sessions struct {
	coppicev1.UnimplementedSessionServiceServer
	*Backend
}

func (s sessions) CreateSession(ctx context.Context, req *coppicev1.CreateSessionRequest) (*coppicev1.CreateSessionResponse, error) {
	if err := own(caller(ctx), req); err != nil {
		return nil, err
	}
	if err := s.paceCreates(ctx, 1); err != nil {
		return nil, err
	}
	created, err := s.Sessions.Create(ctx, organisation(ctx), req)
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

func (s sessions) GetSession(ctx context.Context, req *coppicev1.GetSessionRequest) (*coppicev1.GetSessionResponse, error) {
	session, err := s.Store.Session(ctx, organisation(ctx), req.GetSession())
	if err != nil {
		return nil, err
	}
	if req.GetLive() {
		session.Activity = s.Sessions.Activity(ctx, session)
	}
	return &coppicev1.GetSessionResponse{Session: session.Session}, nil
}

func (s sessions) GetSessionUsage(ctx context.Context, req *coppicev1.GetSessionUsageRequest) (*coppicev1.GetSessionUsageResponse, error) {
	session, err := s.Store.Session(ctx, organisation(ctx), req.GetSession())
	if err != nil {
		return nil, err
	}
	if session.GetState() != coppicev1.SessionState_SESSION_STATE_RUNNING {
		return nil, status.Errorf(codes.FailedPrecondition, "session %s is not running", session.GetId())
	}
	g := s.guest(session.GetId(), 0)
	g.passive = true
	used, err := ask(ctx, g, guestv1.WorkServiceClient.GetUsage, &guestv1.GetUsageRequest{})
	return &coppicev1.GetSessionUsageResponse{
		Cpus: s.Sessions.Activity(ctx, session).GetCpus(), MemoryBytes: used.GetMemoryBytes(), CacheBytes: used.GetCacheBytes(), DiskBytes: used.GetDiskBytes(),
	}, err
}

func (s sessions) ListSessions(ctx context.Context, req *coppicev1.ListSessionsRequest) (*coppicev1.ListSessionsResponse, error) {
	c := caller(ctx)
	if c.GetRole() == coppicev1.Role_ROLE_PLATFORM {
		return s.listEverywhere(ctx, req)
	}
	if c.GetSessionId() != "" {
		// Paging through the others would tell of them.
		own, err := s.Store.Sessions(ctx, c.GetOrganisation(), []string{c.GetSessionId()})
		if session := own[c.GetSessionId()]; session != nil && session.Matches(req) {
			return &coppicev1.ListSessionsResponse{Sessions: []*coppicev1.Session{session.Session}}, nil
		}
		return &coppicev1.ListSessionsResponse{}, err
	}
	if req.Project = cmp.Or(req.GetProject(), c.GetProject()); isConfined(c) && req.GetProject() != c.GetProject() {
		return &coppicev1.ListSessionsResponse{}, nil
	}
	page, next, err := s.Store.ListSessions(ctx, c.GetOrganisation(), req, pageSize(req))
	return &coppicev1.ListSessionsResponse{Sessions: page, NextPageToken: next}, err
}

// listEverywhere lists one organisation's sessions after another's.
func (s sessions) listEverywhere(ctx context.Context, req *coppicev1.ListSessionsRequest) (*coppicev1.ListSessionsResponse, error) {
	orgs, err := s.Store.Organisations(ctx)
	var first string
	first, req.PageToken, _ = strings.Cut(req.GetPageToken(), " ")
	start, _ := slices.BinarySearch(orgs, first)
	for i := start; i < len(orgs); i++ {
		page, next, err := s.Store.ListSessions(ctx, orgs[i], req, pageSize(req))
		if next != "" {
			next = orgs[i] + " " + next
		} else if i+1 < len(orgs) {
			next = orgs[i+1]
		}
		if req.PageToken = ""; len(page) > 0 || strings.Contains(next, " ") || err != nil {
			return &coppicev1.ListSessionsResponse{Sessions: page, NextPageToken: next}, err
		}
	}
	return &coppicev1.ListSessionsResponse{}, err
}

func (s sessions) UpdateSession(ctx context.Context, req *coppicev1.UpdateSessionRequest) (*coppicev1.UpdateSessionResponse, error) {
	// It wakes E2B's sandboxes, whose timeouts then begin anew.
	if caller(ctx).GetRole() == coppicev1.Role_ROLE_PLATFORM && slices.ContainsFunc(req.GetUpdateMask().GetPaths(), func(path string) bool {
		return path != "suspend_time" && path != "delete_time" && path != "annotations"
	}) {
		return nil, status.Error(codes.PermissionDenied, "the platform's key may change only a session's deadlines and annotations")
	}
	return s.Sessions.Update(ctx, organisation(ctx), req)
}

func (s sessions) DeleteSession(ctx context.Context, req *coppicev1.DeleteSessionRequest) (*coppicev1.DeleteSessionResponse, error) {
	return &coppicev1.DeleteSessionResponse{}, s.Sessions.Delete(ctx, organisation(ctx), req)
}

func (s sessions) PauseSession(ctx context.Context, req *coppicev1.PauseSessionRequest) (*coppicev1.PauseSessionResponse, error) {
	session, err := s.Sessions.Pause(ctx, organisation(ctx), req)
	return &coppicev1.PauseSessionResponse{Session: session}, err
}

func (s sessions) ResumeSession(ctx context.Context, req *coppicev1.ResumeSessionRequest) (*coppicev1.ResumeSessionResponse, error) {
	session, err := s.Sessions.Resume(ctx, organisation(ctx), req)
	return &coppicev1.ResumeSessionResponse{Session: session}, err
}

func (s sessions) SuspendSession(ctx context.Context, req *coppicev1.SuspendSessionRequest) (*coppicev1.SuspendSessionResponse, error) {
	session, err := s.Sessions.Suspend(ctx, organisation(ctx), req)
	return &coppicev1.SuspendSessionResponse{Session: session}, err
}

func (s sessions) RestoreSession(ctx context.Context, req *coppicev1.RestoreSessionRequest) (*coppicev1.RestoreSessionResponse, error) {
	session, err := s.Sessions.Restore(ctx, organisation(ctx), req)
	return &coppicev1.RestoreSessionResponse{Session: session}, err
}

func (s sessions) RollbackSession(ctx context.Context, req *coppicev1.RollbackSessionRequest) (*coppicev1.RollbackSessionResponse, error) {
	return s.Sessions.Rollback(ctx, organisation(ctx), req)
}

func (s sessions) UndoCommand(ctx context.Context, req *coppicev1.UndoCommandRequest) (*coppicev1.UndoCommandResponse, error) {
	return s.Sessions.Undo(ctx, organisation(ctx), req)
}

func (s sessions) ForkSession(ctx context.Context, req *coppicev1.ForkSessionRequest) (*coppicev1.ForkSessionResponse, error) {
	if err := s.paceCreates(ctx, max(req.GetCount(), 1)); err != nil {
		return nil, err
	}
	return s.Sessions.Fork(ctx, organisation(ctx), req)
}
