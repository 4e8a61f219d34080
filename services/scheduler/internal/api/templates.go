package api

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/rpc"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/store"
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
	keeper, err := t.Sessions.ImportDisk(ctx, organisation(ctx), spec, func() (part *coppicev1.ImportTemplateRequest, _ error) {
		if part, first = first, nil; len(part.GetData()) > 0 || part.GetEndOfLayer() {
			return part, nil
		}
		return stream.Recv()
	})
	if err != nil {
		return err
	}
	template, err := t.finish(ctx, keeper, spec)
	if err != nil {
		return err
	}
	return stream.SendAndClose(&coppicev1.ImportTemplateResponse{Template: template})
}

func (t templateService) CreateTemplate(ctx context.Context, req *coppicev1.CreateTemplateRequest) (*coppicev1.CreateTemplateResponse, error) {
	keeper, err := t.Sessions.CopySnapshot(ctx, organisation(ctx), req)
	if err != nil {
		return nil, err
	}
	template, err := t.finish(ctx, keeper, req.GetSpec())
	return &coppicev1.CreateTemplateResponse{Template: template}, err
}

func (t templateService) finish(ctx context.Context, keeper *store.Session, spec *coppicev1.TemplateSpec) (*coppicev1.Template, error) {
	if !spec.GetCold() && !sessions.DescribeTemplate(keeper).GetWarm() {
		if err := t.warmUp(ctx, keeper, spec); err != nil {
			t.Sessions.Discard(keeper)
			return nil, err
		}
	}
	return t.Sessions.Publish(ctx, keeper, spec)
}

// warmUp boots a template, and gives its keeper a full snapshot of it once it is ready.
func (t templateService) warmUp(ctx context.Context, keeper *store.Session, spec *coppicev1.TemplateSpec) error {
	org, never := organisation(ctx), durationpb.New(0)
	session, err := t.Sessions.CreateFrom(ctx, keeper, approvals.ActorKeyID(caller(ctx)), &coppicev1.CreateSessionRequest{
		Template: spec.GetName(), Egress: spec.GetEgress(), Ephemeral: true,
		SnapshotSchedule: &coppicev1.SnapshotSchedule{DiskInterval: never, FullInterval: never, UploadInterval: never},
		IdlePolicy:       &coppicev1.IdlePolicy{PauseAfter: never, SuspendAfter: never},
	})
	if err != nil {
		return err
	}
	t.Sessions.KeepAlive(ctx, session)
	defer t.Sessions.Discard(session)
	if err := t.guests.AwaitReady(ctx, caller(ctx), session); err != nil {
		return err
	}
	// Every command would fail for a user that the disk lacks.
	if err := t.guests.CheckDefaultUser(ctx, caller(ctx), session.GetId()); err != nil {
		return err
	}
	taken, err := t.Sessions.Snapshot(ctx, org, &coppicev1.CreateSnapshotRequest{Session: session.GetId(), Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL})
	if err != nil {
		return err
	}
	snapshot, err := t.Store.Snapshot(ctx, session, taken.GetId())
	if err == nil {
		_, err = t.Sessions.KeepCopy(ctx, keeper, session, snapshot, false)
	}
	return err
}

func (t templateService) GetTemplate(ctx context.Context, req *coppicev1.GetTemplateRequest) (*coppicev1.GetTemplateResponse, error) {
	describe := t.Sessions.Template
	if req.GetIncludeBuildEnv() {
		// Whoever may build from the template could print the values in a step.
		if err := principal(ctx).CheckMethod(coppicev1.TemplateService_ImportTemplate_FullMethodName); err != nil {
			return nil, rpc.Wrap(err, "only a key that may build templates can read their build-only variables")
		}
		describe = t.Sessions.TemplateWithBuildEnv
	}
	template, err := describe(ctx, organisation(ctx), req.GetTemplate())
	return &coppicev1.GetTemplateResponse{Template: template}, err
}

// builtInPage is the token of the last page, if the built-in template has no room before it.
const builtInPage = "built-in"

func (t templateService) ListTemplates(ctx context.Context, req *coppicev1.ListTemplatesRequest) (*coppicev1.ListTemplatesResponse, error) {
	page := &coppicev1.ListTemplatesResponse{}
	if req.GetPageToken() != builtInPage {
		keepers, next, err := t.Store.ListKeepers(ctx, organisation(ctx), req, pageSize(req))
		if page.NextPageToken = next; err != nil {
			return nil, err
		}
		for _, keeper := range keepers {
			page.Templates = append(page.Templates, sessions.DescribeTemplate(keeper))
		}
	}
	switch {
	case page.GetNextPageToken() != "" || len(req.GetLabels()) > 0:
	case len(page.GetTemplates()) == pageSize(req):
		page.NextPageToken = builtInPage
	default:
		base, err := t.Sessions.Template(ctx, organisation(ctx), "")
		if err == nil {
			page.Templates = append(page.Templates, base)
		} else if status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	return page, nil
}

func (t templateService) TagTemplate(ctx context.Context, req *coppicev1.TagTemplateRequest) (*coppicev1.TagTemplateResponse, error) {
	template, err := t.Sessions.TagTemplate(ctx, organisation(ctx), req)
	return &coppicev1.TagTemplateResponse{Template: template}, err
}

func (t templateService) DeleteTemplate(ctx context.Context, req *coppicev1.DeleteTemplateRequest) (*coppicev1.DeleteTemplateResponse, error) {
	return &coppicev1.DeleteTemplateResponse{}, t.Sessions.DeleteTemplate(ctx, organisation(ctx), req)
}
