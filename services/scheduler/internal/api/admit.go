package api

import (
	"context"
	"errors"
	"strings"
	"time"

	"buf.build/go/protovalidate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Load balancers check health without a key, and learn nothing by it.
var healthMethods = "/" + grpc_health_v1.Health_ServiceDesc.ServiceName + "/"

// identify gives a call its caller, whose key may have ended.
func (b *Backend) identify(ctx context.Context, method string) (context.Context, error) {
	if strings.HasPrefix(method, healthMethods) {
		return ctx, nil
	}
	c, err := b.authenticate(ctx)
	return context.WithValue(ctx, credentialKey{}, c), err
}

func (b *Backend) identifyUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	ctx, err := b.identify(ctx, info.FullMethod)
	if err != nil {
		return nil, err
	}
	return handler(ctx, req)
}

func (b *Backend) identifyStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, err := b.identify(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	return handler(service, checkedStream{stream, ctx, func(any) error { return nil }})
}

// admitCall is all that can be decided before a request has been read.
func (b *Backend) admitCall(ctx context.Context, method string) error {
	c := credentialOf(ctx)
	if err := b.checkLive(ctx, c.record.GetKey()); err != nil {
		return err
	}
	if err := b.pace(ctx, method); err != nil {
		return err
	}
	return c.may(method)
}

func (b *Backend) admitRequest(ctx context.Context, method string, req any) error {
	if err := validate(req); err != nil {
		return err
	}
	return b.confine(ctx, method, req.(proto.Message))
}

func (b *Backend) admitUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if caller(ctx) == nil {
		return handler(ctx, req)
	}
	if err := b.admitCall(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	if err := b.admitRequest(ctx, info.FullMethod, req); err != nil {
		return nil, err
	}
	if access[info.FullMethod]&lingering == 0 {
		return handler(ctx, req)
	}
	var response any
	err := b.whileKeyLives(ctx, func(ctx context.Context) (err error) {
		response, err = handler(ctx, req)
		return err
	})
	return response, err
}

func (b *Backend) admitStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if caller(stream.Context()) == nil {
		return handler(service, stream)
	}
	if err := b.admitCall(stream.Context(), info.FullMethod); err != nil {
		return err
	}
	return b.whileKeyLives(stream.Context(), func(ctx context.Context) error {
		return handler(service, checkedStream{stream, ctx, func(req any) error {
			if ctx.Err() != nil {
				return status.FromContextError(ctx.Err()).Err()
			}
			return b.admitRequest(ctx, info.FullMethod, req)
		}})
	})
}

// whileKeyLives cancels a call when its key ends, and then returns why the key has ended.
func (b *Backend) whileKeyLives(ctx context.Context, call func(context.Context) error) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	go b.endWithKey(ctx, end)
	err := call(ctx)
	if cause := context.Cause(ctx); status.Code(cause) == codes.Unauthenticated {
		return cause
	}
	return err
}

// endWithKey ends a stream once its key has. One outlasts an outage of the database.
func (b *Backend) endWithKey(ctx context.Context, end func(error)) {
	id := caller(ctx).GetKeyId()
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(staleAfter):
		}
		refusal, _ := b.refusals.get(id, func() (refusal, err error) {
			if err = b.checkLiveByID(ctx, id); status.Code(err) == codes.Unauthenticated {
				return err, nil
			}
			return nil, err
		})
		if refusal != nil {
			end(refusal)
		}
	}
}

// checkedStream has another context, and a check of each request.
type checkedStream struct {
	grpc.ServerStream
	ctx   context.Context
	check func(req any) error
}

func (s checkedStream) Context() context.Context { return s.ctx }

func (s checkedStream) RecvMsg(req any) error {
	if err := s.ServerStream.RecvMsg(req); err != nil {
		return err
	}
	return s.check(req)
}

func validate(req any) error {
	err := protovalidate.Validate(req.(proto.Message))
	var invalid *protovalidate.ValidationError
	if !errors.As(err, &invalid) {
		return err
	}
	return status.Errorf(codes.InvalidArgument, "%.500s", invalid.Violations[0].String())
}
