package api

import (
	"context"
	"errors"
	"strings"

	"buf.build/go/protovalidate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Load balancers check health without a key, and learn nothing by it.
var healthMethods = "/" + grpc_health_v1.Health_ServiceDesc.ServiceName + "/"

type organisationKey struct{}

// organisation is the caller's.
func organisation(ctx context.Context) string {
	return ctx.Value(organisationKey{}).(string)
}

// FirstOrganisation is that of the bootstrap key, and so the operator's.
const FirstOrganisation = "default"

func operatorOnly(ctx context.Context, subjectIs string) error {
	if organisation(ctx) != FirstOrganisation {
		return status.Errorf(codes.PermissionDenied, "%s the operator's: use a key of the organisation %q", subjectIs, FirstOrganisation)
	}
	return nil
}

func (b *Backend) admitUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	ctx, err := b.authenticate(ctx, info.FullMethod)
	if err != nil {
		return nil, err
	}
	if err := validate(req); err != nil {
		return nil, err
	}
	return handler(ctx, req)
}

func (b *Backend) admitStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, err := b.authenticate(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	return handler(service, admittedStream{ServerStream: stream, ctx: ctx})
}

type admittedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s admittedStream) Context() context.Context { return s.ctx }

func (s admittedStream) RecvMsg(req any) error {
	if err := s.ServerStream.RecvMsg(req); err != nil {
		return err
	}
	return validate(req)
}

func (b *Backend) authenticate(ctx context.Context, method string) (context.Context, error) {
	if strings.HasPrefix(method, healthMethods) {
		return ctx, nil
	}
	words := strings.Fields(strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), " "))
	if len(words) != 2 || !strings.EqualFold(words[0], "Bearer") {
		return nil, status.Error(codes.Unauthenticated, "the call has no API key: set COPPICE_API_KEY, or send the metadata `authorization: Bearer KEY`")
	}
	org, err := b.Store.KeyOwner(ctx, words[1])
	if err != nil {
		return nil, err
	}
	if org == "" {
		return nil, status.Error(codes.Unauthenticated, "the API key is not known here: check COPPICE_API_KEY against the stack's client.env")
	}
	return context.WithValue(ctx, organisationKey{}, org), nil
}

func validate(req any) error {
	err := protovalidate.Validate(req.(proto.Message))
	var invalid *protovalidate.ValidationError
	if !errors.As(err, &invalid) {
		return err
	}
	return status.Errorf(codes.InvalidArgument, "%.500s", invalid.Violations[0].String())
}
