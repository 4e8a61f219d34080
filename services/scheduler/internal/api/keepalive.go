package api

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (s sessions) KeepSessionAlive(req *coppicev1.KeepSessionAliveRequest, stream grpc.ServerStreamingServer[coppicev1.KeepSessionAliveResponse]) error {
	ctx := stream.Context()
	session, err := s.Store.Session(ctx, organisation(ctx), req.GetSession())
	if err != nil {
		return err
	}
	if !session.Record.GetLease().GetEphemeral() {
		return status.Errorf(codes.FailedPrecondition, "session %s is not ephemeral, so it stays without being kept alive", session.GetId())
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
