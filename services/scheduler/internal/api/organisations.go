package api

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// maxOrganisations bounds the work that still reads all of them: a scheduler's start, a drain, and
// the platform key's search for a session.
const maxOrganisations = 10_000

type organisationService struct {
	coppicev1.UnimplementedOrganisationServiceServer
	*Backend
}

// organisationNamed reads an organisation, by default the caller's. Only the operator can read others.
func (b *Backend) organisationNamed(ctx context.Context, name string) (*coppicev1.Organisation, error) {
	r, err := b.organisationRecord(ctx, cmp.Or(name, organisation(ctx)))
	return r.GetOrganisation(), err
}

func (b *Backend) organisationRecord(ctx context.Context, name string) (r *recordv1.Organisation, err error) {
	if name == organisation(ctx) || auth.IsOperator(caller(ctx)) {
		r, err = b.Store.Organisation(ctx, name)
	}
	if err == nil && (r == nil || r.GetDeleted()) {
		return nil, status.Errorf(codes.NotFound, "there is no organisation %.80q: list the organisations to see their names", name)
	}
	return r, err
}

func (o organisationService) describe(ctx context.Context, name string) (*coppicev1.Organisation, error) {
	org, err := o.organisationNamed(ctx, name)
	if err == nil {
		org.Used, err = o.Store.Used(ctx, org.GetName(), "")
	}
	return org, err
}

func (o organisationService) CreateOrganisation(ctx context.Context, req *coppicev1.CreateOrganisationRequest) (*coppicev1.CreateOrganisationResponse, error) {
	name := req.GetName()
	_, err := idempotency.Once(ctx, o.Store, name, req, func(txn *store.Txn, _ *recordv1.Receipt) error {
		if old, err := o.Store.Organisation(ctx, name); old != nil || err != nil {
			return cmp.Or(err, status.Errorf(codes.AlreadyExists, "there is or was an organisation %q: choose another name", name))
		}
		if count, err := o.Store.CountOrganisations(ctx); count >= maxOrganisations || err != nil {
			return cmp.Or(err, status.Errorf(codes.ResourceExhausted, "there have been %d organisations, which is the limit: use projects", maxOrganisations))
		}
		txn.PutOrganisation(nil, &recordv1.Organisation{
			Organisation: &coppicev1.Organisation{Name: name, Quota: req.GetQuota(), Rates: req.GetRates(), CreateTime: timestamppb.Now()},
		})
		return o.Store.RegisterOrganisation(ctx, name)
	})
	if err != nil {
		return nil, err
	}
	org, err := o.describe(ctx, name)
	return &coppicev1.CreateOrganisationResponse{Organisation: org}, err
}

func (o organisationService) GetOrganisation(ctx context.Context, req *coppicev1.GetOrganisationRequest) (*coppicev1.GetOrganisationResponse, error) {
	org, err := o.describe(ctx, req.GetName())
	return &coppicev1.GetOrganisationResponse{Organisation: org}, err
}

func (o organisationService) ListOrganisations(ctx context.Context, req *coppicev1.ListOrganisationsRequest) (*coppicev1.ListOrganisationsResponse, error) {
	names, err := o.Store.Organisations(ctx)
	names = slices.DeleteFunc(names, func(name string) bool { return name != organisation(ctx) && !auth.IsOperator(caller(ctx)) })
	response := &coppicev1.ListOrganisationsResponse{}
	names, response.NextPageToken = pageOf(req, names, func(name string) string { return name })
	for _, name := range names {
		if org, err := o.describe(ctx, name); err == nil {
			response.Organisations = append(response.Organisations, org)
		} else if status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	return response, err
}

// update edits an organisation's record, once for each request id.
func (o organisationService) update(ctx context.Context, req idempotency.Request, name string, edit func(*store.Txn, *recordv1.Organisation) error) error {
	_, err := idempotency.Once(ctx, o.Store, name, req, func(txn *store.Txn, _ *recordv1.Receipt) error {
		old, err := o.organisationRecord(ctx, name)
		if err != nil {
			return err
		}
		r := proto.CloneOf(old)
		err = edit(txn, r)
		txn.PutOrganisation(old, r)
		return err
	})
	return err
}

func (o organisationService) UpdateOrganisation(ctx context.Context, req *coppicev1.UpdateOrganisationRequest) (*coppicev1.UpdateOrganisationResponse, error) {
	err := o.update(ctx, req, req.GetName(), func(_ *store.Txn, r *recordv1.Organisation) error {
		org := r.GetOrganisation()
		org.Quota, org.Rates = cmp.Or(req.GetQuota(), org.GetQuota()), cmp.Or(req.GetRates(), org.GetRates())
		return nil
	})
	if err != nil {
		return nil, err
	}
	org, err := o.describe(ctx, req.GetName())
	return &coppicev1.UpdateOrganisationResponse{Organisation: org}, err
}

func (o organisationService) DeleteOrganisation(ctx context.Context, req *coppicev1.DeleteOrganisationRequest) (*coppicev1.DeleteOrganisationResponse, error) {
	name := req.GetName()
	if name == auth.OperatorOrganisation {
		return nil, status.Error(codes.FailedPrecondition, "the operator's own organisation cannot be deleted")
	}
	err := o.update(ctx, req, name, func(txn *store.Txn, r *recordv1.Organisation) error {
		r.Deleted = true
		txn.RequireEmpty()
		return o.checkEmpty(ctx, name, "")
	})
	if err != nil {
		return nil, err
	}
	if err := o.Eraser.Erase(ctx, name); err != nil {
		return nil, rpc.Wrap(err, "the organisation is deleted, and Coppice will keep trying to erase its data")
	}
	return &coppicev1.DeleteOrganisationResponse{}, nil
}

func (b *Backend) checkEmpty(ctx context.Context, org, project string) error {
	used, err := b.Store.Used(ctx, org, project)
	if used.GetSessions()+used.GetTemplates() > 0 {
		return status.Errorf(codes.FailedPrecondition, "%s still has %d sessions and %d templates: delete them first, and wait ten minutes after deleting a template", cmp.Or(project, org), used.GetSessions(), used.GetTemplates())
	}
	return err
}
