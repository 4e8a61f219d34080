package guestproxy

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// OpenConnection connects to a TCP port in the sandbox.
func (p *Proxy) OpenConnection(ctx context.Context, call Call, req *coppicev1.OpenConnectionRequest) (*coppicev1.OpenConnectionResponse, error) {
	g, id := p.guest(call, req.GetSession()), ids.Connection.For(req.GetRequestId())
	if _, err := invoke(ctx, g, guestv1.WorkServiceClient.OpenConnection, &guestv1.OpenConnectionRequest{Id: id, Port: req.GetPort()}); err != nil {
		return nil, err
	}
	return &coppicev1.OpenConnectionResponse{Connection: &coppicev1.Connection{SessionId: g.idOrName, Id: id, Epoch: g.epoch}}, nil
}

func (p *Proxy) guestForConnection(call Call, connection *coppicev1.Connection) *guest {
	g := p.guest(call, connection.GetSessionId())
	g.epoch = connection.GetEpoch()
	return g
}

// ReadConnection streams what the server in the sandbox sends. It does not wake the session.
func (p *Proxy) ReadConnection(call Call, req *coppicev1.ReadConnectionRequest, stream grpc.ServerStreamingServer[coppicev1.ReadConnectionResponse]) error {
	// The headers tell the caller that the stream is open, even if the server sends nothing.
	if err := stream.SendHeader(nil); err != nil {
		return err
	}
	g := p.guestForConnection(call, req.GetConnection())
	g.passive = true
	g.onWait = func(waiting *coppicev1.SessionWait) error {
		return stream.Send(&coppicev1.ReadConnectionResponse{Waiting: waiting})
	}
	read := &guestv1.ReadOutputRequest{Id: req.GetConnection().GetId(), Cursor: &coppicev1.Cursor{StdoutOffset: req.GetOffset()}}
	return g.readOutput(stream.Context(), read, func(output *coppicev1.Output) error {
		if output.GetStdout() == nil {
			return status.Error(codes.DataLoss, "the sandbox no longer holds the connection's data at this offset: connect again")
		}
		return stream.Send(&coppicev1.ReadConnectionResponse{Data: output.GetStdout()})
	})
}

// WriteConnection sends data to the server in the sandbox.
func (p *Proxy) WriteConnection(ctx context.Context, call Call, req *coppicev1.WriteConnectionRequest) (*coppicev1.WriteConnectionResponse, error) {
	g := p.guestForConnection(call, req.GetConnection())
	g.passive = req.GetWait()
	_, err := invoke(ctx, g, guestv1.WorkServiceClient.WriteInput,
		&guestv1.WriteInputRequest{Id: req.GetConnection().GetId(), Offset: &req.Offset, Data: req.GetData(), Close: req.GetClose()})
	return &coppicev1.WriteConnectionResponse{}, err
}

// CloseConnection frees a connection if call.Session is running, and otherwise does nothing.
func (p *Proxy) CloseConnection(ctx context.Context, call Call, req *coppicev1.CloseConnectionRequest) {
	if isRunning(call.Session) {
		p.guestForConnection(call, req.GetConnection()).closeTransfer(ctx, req.GetConnection().GetId())
	}
}
