package api

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/templates"
)

type templateService struct {
	coppicev1.UnimplementedTemplateServiceServer
	*Backend
}

func (t templateService) ImportTemplate(stream grpc.ClientStreamingServer[coppicev1.ImportTemplateRequest, coppicev1.ImportTemplateResponse]) error {
	ctx := stream.Context()
	first, err := stream.Recv()
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	spec := first.GetSpec()
	if spec == nil {
		return status.Error(codes.InvalidArgument, "the first request of the stream needs a spec")
	}
	template, err := t.Templates.FromLayers(ctx, t.buildRequest(ctx, spec), func() (part *coppicev1.ImportTemplateRequest, _ error) {
		if part, first = first, nil; len(part.GetData()) > 0 || part.GetEndOfLayer() {
			return part, nil
		}
		return stream.Recv()
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(&coppicev1.ImportTemplateResponse{Template: template})
}

func (t templateService) CreateTemplate(ctx context.Context, req *coppicev1.CreateTemplateRequest) (*coppicev1.CreateTemplateResponse, error) {
	template, err := t.Templates.FromSnapshot(ctx, t.buildRequest(ctx, req.GetSpec()), req.GetSession(), req.GetSnapshot(), req.GetPreviousTemplate())
	return &coppicev1.CreateTemplateResponse{Template: template}, err
}

func (t templateService) CopyTemplate(ctx context.Context, req *coppicev1.CopyTemplateRequest) (*coppicev1.CopyTemplateResponse, error) {
	template, err := t.Templates.FromTemplate(ctx, t.buildRequest(ctx, req.GetSpec()), req.GetTemplate())
	return &coppicev1.CopyTemplateResponse{Template: template}, err
}

func (t templateService) buildRequest(ctx context.Context, spec *coppicev1.TemplateSpec) templates.Request {
	return templates.Request{
		Org: organisation(ctx), Actor: approvals.ActorKeyID(caller(ctx)), Spec: spec,
		AwaitReady: func(ctx context.Context, session *store.Session) error {
			if err := t.guests.AwaitReady(ctx, caller(ctx), session); err != nil {
				return err
			}
			// If the disk lacks the template's user, every command in its sessions would fail.
			return t.guests.CheckDefaultUser(ctx, caller(ctx), session.GetId())
		},
		WarmUp: func(ctx context.Context, session *store.Session) { t.guests.WarmUp(ctx, caller(ctx), session.GetId()) },
	}
}

func (t templateService) GetTemplate(ctx context.Context, req *coppicev1.GetTemplateRequest) (*coppicev1.GetTemplateResponse, error) {
	if req.GetIncludeBuildEnv() {
		// Whoever may build from the template could print the values in a step.
		if err := principal(ctx).CheckMethod(coppicev1.TemplateService_ImportTemplate_FullMethodName); err != nil {
			return nil, rpc.Wrap(err, "only a key that may build templates can read their build-only variables")
		}
	}
	template, err := t.Templates.Get(ctx, organisation(ctx), req.GetTemplate(), req.GetIncludeBuildEnv())
	return &coppicev1.GetTemplateResponse{Template: template}, err
}

func (t templateService) ListTemplates(ctx context.Context, req *coppicev1.ListTemplatesRequest) (*coppicev1.ListTemplatesResponse, error) {
	return t.Templates.List(ctx, organisation(ctx), req, pageSize(req))
}

func (t templateService) TagTemplate(ctx context.Context, req *coppicev1.TagTemplateRequest) (*coppicev1.TagTemplateResponse, error) {
	template, err := t.Templates.Tag(ctx, organisation(ctx), req)
	return &coppicev1.TagTemplateResponse{Template: template}, err
}

func (t templateService) DeleteTemplate(ctx context.Context, req *coppicev1.DeleteTemplateRequest) (*coppicev1.DeleteTemplateResponse, error) {
	return &coppicev1.DeleteTemplateResponse{}, t.Templates.Delete(ctx, organisation(ctx), req)
}
