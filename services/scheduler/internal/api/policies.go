package api

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type policyService struct {
	coppicev1.UnimplementedPolicyServiceServer
	*Backend
}

func (p policyService) SetPolicy(ctx context.Context, req *coppicev1.SetPolicyRequest) (*coppicev1.SetPolicyResponse, error) {
	stored, err := p.Policies.Set(ctx, organisation(ctx), req)
	return &coppicev1.SetPolicyResponse{Policy: stored}, err
}

func (p policyService) GetPolicy(ctx context.Context, req *coppicev1.GetPolicyRequest) (*coppicev1.GetPolicyResponse, error) {
	stored, err := p.Store.Policies.Get(ctx, organisation(ctx), req.GetName())
	return &coppicev1.GetPolicyResponse{Policy: stored}, err
}

func (p policyService) ListPolicies(ctx context.Context, req *coppicev1.ListPoliciesRequest) (*coppicev1.ListPoliciesResponse, error) {
	size, response := pageSize(req), &coppicev1.ListPoliciesResponse{}
	names, err := p.Store.Policies.Names(ctx, organisation(ctx), req.GetPageToken(), size+1)
	if len(names) > size {
		names, response.NextPageToken = names[:size], names[size-1]
	}
	for _, name := range names {
		stored, _, err := p.Store.Policies.GetWithRevision(ctx, organisation(ctx), name)
		if err != nil {
			return nil, err
		}
		if stored != nil {
			stored.Source = ""
			response.Policies = append(response.Policies, stored)
		}
	}
	return response, err
}

func (p policyService) DeletePolicy(ctx context.Context, req *coppicev1.DeletePolicyRequest) (*coppicev1.DeletePolicyResponse, error) {
	return &coppicev1.DeletePolicyResponse{}, p.Policies.Delete(ctx, organisation(ctx), req)
}

func (p policyService) TestPolicy(ctx context.Context, req *coppicev1.TestPolicyRequest) (*coppicev1.TestPolicyResponse, error) {
	compiled, err := p.policyToTest(ctx, req)
	if err != nil {
		return nil, err
	}
	decide := compiled.DecideAsSession
	if req.GetCeiling() {
		decide = compiled.DecideAsCeiling
	}
	return &coppicev1.TestPolicyResponse{Decision: decide(ctx, req.GetInput().AsMap())}, nil
}

func (p policyService) policyToTest(ctx context.Context, req *coppicev1.TestPolicyRequest) (_ *policy.Policy, err error) {
	stored := &coppicev1.Policy{Source: req.GetSource()}
	switch {
	case req.GetName() != "":
		stored, err = p.Store.Policies.Get(ctx, organisation(ctx), req.GetName())
	case req.GetPolicy() != nil && caller(ctx).GetRole() != coppicev1.Role_ROLE_ADMIN:
		// Rego has no memory cap, so an agent's key must not run arbitrary Rego in the scheduler.
		err = status.Error(codes.PermissionDenied, "testing Rego source takes an admin's key: name a stored policy instead")
	case req.GetPolicy() != nil:
	case !req.GetCeiling():
		return policy.Builtin(), nil
	default:
		if stored, err = p.Store.Policies.Ceiling(ctx, organisation(ctx)); err == nil && stored == nil {
			err = status.Error(codes.NotFound, "the organisation has no ceiling: name a policy to test as the ceiling")
		}
	}
	if err != nil {
		return nil, err
	}
	return policy.Compile(ctx, stored.GetSource())
}

func (p policyService) SetCeiling(ctx context.Context, req *coppicev1.SetCeilingRequest) (*coppicev1.SetCeilingResponse, error) {
	stored, err := p.Policies.SetCeiling(ctx, organisation(ctx), req)
	return &coppicev1.SetCeilingResponse{Policy: stored}, err
}

func (p policyService) GetCeiling(ctx context.Context, _ *coppicev1.GetCeilingRequest) (*coppicev1.GetCeilingResponse, error) {
	stored, err := p.Store.Policies.Ceiling(ctx, organisation(ctx))
	return &coppicev1.GetCeilingResponse{Policy: stored}, err
}

func (p policyService) DeleteCeiling(ctx context.Context, req *coppicev1.DeleteCeilingRequest) (*coppicev1.DeleteCeilingResponse, error) {
	return &coppicev1.DeleteCeilingResponse{}, p.Policies.DeleteCeiling(ctx, organisation(ctx), req)
}
