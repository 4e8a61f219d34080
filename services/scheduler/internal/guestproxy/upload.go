package guestproxy

import (
	"context"
	"errors"
	"io"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/payload"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// pipelineDepth is how many chunks of an upload may be on their way to the guest at once.
const pipelineDepth = 4

// upload passes a stream's chunks to the guest, and acknowledges them in order. Each chunk is sent
// as soon as it arrives. If that fails for any reason, it is sent again in its turn, with the
// usual retries.
type upload struct {
	*guest
	id     string
	stream coppicev1.FileService_WriteFileServer
	// target is the session as of the last successful call, or nil to send each chunk in its turn.
	target atomic.Pointer[store.Session]
}

// chunk is a request, or the error that came in its place.
type chunk struct {
	*coppicev1.WriteFileRequest
	err error
	// pipelined waits for the result of the first attempt. It is nil if none was made.
	pipelined func() (*guestv1.WriteInputResponse, error)
}

func (g *guest) upload(id string, first *coppicev1.WriteFileRequest, stream coppicev1.FileService_WriteFileServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	u := &upload{guest: g, id: id, stream: stream}
	u.target.Store(g.cached)
	// One more chunk is being written, and one is being received.
	chunks := make(chan chunk, pipelineDepth-2)
	if !first.GetLast() {
		go u.receive(ctx, first.GetOffset()+uint64(len(first.GetData())), chunks)
	}
	for next := (chunk{WriteFileRequest: first}); ; {
		reply, err := u.write(ctx, next)
		if err != nil {
			return err
		}
		payload.Free(next.GetData())
		if err := stream.Send(&coppicev1.WriteFileResponse{Offset: reply.GetOffset(), Epoch: g.epoch}); err != nil || next.GetLast() {
			return err
		}
		select {
		case next = <-chunks:
		case <-ctx.Done(): // The key may have been revoked, which does not interrupt Recv.
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

// receive reads the requests after the first, which ends at offset.
func (u *upload) receive(ctx context.Context, offset uint64, chunks chan<- chunk) {
	for next := (chunk{}); next.err == nil && !next.GetLast(); offset = next.GetOffset() + uint64(len(next.GetData())) {
		request, err := u.stream.Recv()
		if errors.Is(err, io.EOF) {
			err = status.Error(codes.InvalidArgument, "the stream ended before a request with `last`, so the upload was discarded")
		}
		next = chunk{WriteFileRequest: request, err: err}
		// After a jump ahead, the guest would wait for bytes that never come.
		if session := u.target.Load(); err == nil && request.GetOffset() == offset && session != nil && u.Sessions.IsRunning(session) {
			next.pipelined = u.pipeline(ctx, session, request)
		}
		select {
		case chunks <- next:
		case <-ctx.Done():
			return
		}
	}
}

// pipeline starts one attempt to write a chunk.
func (u *upload) pipeline(ctx context.Context, session *store.Session, request *coppicev1.WriteFileRequest) func() (*guestv1.WriteInputResponse, error) {
	var reply *guestv1.WriteInputResponse
	done := make(chan error, 1)
	go func() {
		done <- u.Fleet.CallOnce(session.GetNode(), func(node *grpc.ClientConn) (err error) {
			reply, err = guestv1.NewWorkServiceClient(&guestConn{node: node}).WriteInput(u.toSandbox(ctx, session), u.input(request, true))
			return err
		})
	}()
	return func() (*guestv1.WriteInputResponse, error) {
		err := <-done
		return reply, err
	}
}

// write returns once the guest has written a chunk.
func (u *upload) write(ctx context.Context, c chunk) (*guestv1.WriteInputResponse, error) {
	if c.err != nil {
		return nil, c.err
	}
	if c.pipelined != nil {
		reply, err := c.pipelined()
		if err == nil {
			return reply, nil
		}
		// An older daemon refuses chunks that overtake others, and a busy one has no room for them.
		if code := status.Code(err); code == codes.OutOfRange || code == codes.ResourceExhausted {
			u.target.Store(nil)
		}
	}
	reply, err := invoke(ctx, u.guest, guestv1.WorkServiceClient.WriteInput, u.input(c.WriteFileRequest, false))
	if u.target.Load() != nil {
		u.target.Store(u.cached)
	}
	return reply, err
}

func (u *upload) input(request *coppicev1.WriteFileRequest, pipelined bool) *guestv1.WriteInputRequest {
	return &guestv1.WriteInputRequest{Id: u.id, Offset: &request.Offset, Data: request.GetData(), Close: request.GetLast(), Pipelined: pipelined}
}
