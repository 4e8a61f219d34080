package server

import (
	"context"
	"errors"
	"io"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/channel"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/viewer"
)

var workMethods = "/" + guestv1.WorkService_ServiceDesc.ServiceName + "/"

// relay forwards a WorkService call to a guest, and the responses back. It does not decode
// the messages, so this service, which runs as root, parses none of the guest's responses.
func (s *Server) relay(_ any, caller grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(caller)
	target, err := s.relayTarget(caller.Context(), method)
	if err != nil {
		return err
	}
	run := target.Relay
	if sb, ok := target.(*sandbox.Sandbox); ok && (method == guestv1.WorkService_GetUsage_FullMethodName || rpc.IsObserver(caller.Context())) {
		run = sb.Observe
	}
	return run(caller.Context(), func(ctx context.Context, conn grpc.ClientConnInterface) error {
		// Every method of the service takes one request.
		guest, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method,
			grpc.ForceCodecV2(relayCodec{}), grpc.MaxCallRecvMsgSize(channel.MaxRelayed))
		if err != nil {
			return err
		}
		err = forward(caller, guest)
		for err == nil {
			err = forward(guest, caller)
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}

// relayTarget finds the sandbox or the viewer that a call's metadata names.
func (s *Server) relayTarget(ctx context.Context, method string) (viewer.Sandbox, error) {
	if organisation, snapshotID, ok := rpc.IncomingSnapshot(ctx); ok && viewer.AllowsMethod(method) {
		return s.Viewers.Find(organisation, snapshotID)
	}
	sessionID, generation, ok := rpc.IncomingSandbox(ctx)
	if !ok || !strings.HasPrefix(method, workMethods) {
		return nil, status.Errorf(codes.Unimplemented, "unknown method %s", method)
	}
	target, err := s.Registry.FindNewest(&nodev1.SandboxRef{SessionId: sessionID, Generation: generation})
	if err != nil {
		return nil, rpc.NotDelivered(status.Convert(err).Message())
	}
	return target, nil
}

func forward(from interface{ RecvMsg(any) error }, to interface{ SendMsg(any) error }) error {
	var message frame
	if err := from.RecvMsg(&message); err != nil {
		return err
	}
	return to.SendMsg(&message)
}

// frame is an encoded message.
type frame struct{ data mem.BufferSlice }

// relayCodec passes frames through without copying them, and uses protobuf for other messages.
type relayCodec struct{}

func (relayCodec) Name() string { return protocodec.Name }

func (relayCodec) Marshal(v any) (mem.BufferSlice, error) {
	if message, ok := v.(*frame); ok {
		return message.data, nil
	}
	return encoding.GetCodecV2(protocodec.Name).Marshal(v)
}

func (relayCodec) Unmarshal(data mem.BufferSlice, v any) error {
	if message, ok := v.(*frame); ok {
		// gRPC frees data on return, and the marshalled slice once it is sent.
		data.Ref()
		message.data = data
		return nil
	}
	return encoding.GetCodecV2(protocodec.Name).Unmarshal(data, v)
}
