package api

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type ports struct {
	coppicev1.UnimplementedPortServiceServer
	*Backend
}

func (p ports) OpenConnection(ctx context.Context, req *coppicev1.OpenConnectionRequest) (*coppicev1.OpenConnectionResponse, error) {
	g, id := p.guest(req.GetSession(), 0), ids.Connection.For(req.GetRequestId())
	if _, err := ask(ctx, g, guestv1.WorkServiceClient.OpenConnection, &guestv1.OpenConnectionRequest{Id: id, Port: req.GetPort()}); err != nil {
		return nil, err
	}
	return &coppicev1.OpenConnectionResponse{Connection: &coppicev1.Connection{SessionId: g.session, Id: id, Epoch: g.epoch}}, nil
}

func (p ports) carrier(connection *coppicev1.Connection) *guest {
	return p.guest(connection.GetSessionId(), connection.GetEpoch())
}

func (p ports) ReadConnection(req *coppicev1.ReadConnectionRequest, stream grpc.ServerStreamingServer[coppicev1.ReadConnectionResponse]) error {
	// This tells the caller that it is through, however long the server is silent.
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	g := p.carrier(req.GetConnection())
	g.passive = true
	read := &guestv1.ReadOutputRequest{Id: req.GetConnection().GetId(), Cursor: &coppicev1.Cursor{StdoutOffset: req.GetOffset()}}
	ctx := withWaitNotices(stream.Context(), func(waiting *coppicev1.SessionWait) error {
		return stream.Send(&coppicev1.ReadConnectionResponse{Waiting: waiting})
	})
	return g.read(ctx, read, func(output *coppicev1.Output) error {
		if output.GetStdout() == nil {
			return status.Error(codes.DataLoss, "the sandbox no longer holds this part of the connection: connect again")
		}
		return stream.Send(&coppicev1.ReadConnectionResponse{Data: output.GetStdout()})
	})
}

func (p ports) WriteConnection(ctx context.Context, req *coppicev1.WriteConnectionRequest) (*coppicev1.WriteConnectionResponse, error) {
	g := p.carrier(req.GetConnection())
	g.passive = req.GetWait()
	_, err := ask(ctx, g, guestv1.WorkServiceClient.WriteInput,
		&guestv1.WriteInputRequest{Id: req.GetConnection().GetId(), Offset: &req.Offset, Data: req.GetData(), Close: req.GetClose()})
	return &coppicev1.WriteConnectionResponse{}, err
}

func (p ports) CloseConnection(ctx context.Context, req *coppicev1.CloseConnectionRequest) (*coppicev1.CloseConnectionResponse, error) {
	connection := req.GetConnection()
	if session, err := p.Store.Session(ctx, organisation(ctx), connection.GetSessionId()); err == nil && session.GetState() == coppicev1.SessionState_SESSION_STATE_RUNNING {
		p.carrier(connection).closeTransfer(ctx, connection.GetId())
	}
	return &coppicev1.CloseConnectionResponse{}, nil
}
