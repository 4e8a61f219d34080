package api

import (
	"cmp"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
)

type eventService struct {
	coppicev1.UnimplementedEventServiceServer
	*Backend
}

func (e eventService) WatchEvents(req *coppicev1.WatchEventsRequest, stream grpc.ServerStreamingServer[coppicev1.WatchEventsResponse]) error {
	ctx := stream.Context()
	org, id, after := organisation(ctx), cmp.Or(req.GetSession(), caller(ctx).GetSessionId()), req.GetAfter()
	if id != "" {
		session, err := e.Store.Session(ctx, org, id)
		if status.Code(err) == codes.NotFound && ids.Session.Is(id) {
			// A deleted session's events are kept for a while.
			if events, _ := e.Store.Events(ctx, org, id, ""); len(events) > 0 {
				err = nil
			}
		} else if err == nil {
			id = session.GetId()
		}
		if err != nil {
			return err
		}
	}
	return e.Store.Until(ctx, org, id, func() (bool, error) {
		for {
			batch, err := e.Store.Events(ctx, org, id, after)
			if err != nil || len(batch) == 0 {
				return !req.GetFollow(), err
			}
			for _, event := range batch {
				if after = event.GetCursor(); !auth.CanSee(caller(ctx), event.GetSessionId(), event.GetProject()) {
					continue
				}
				if err := stream.Send(&coppicev1.WatchEventsResponse{Event: event}); err != nil {
					return true, err
				}
			}
		}
	})
}
