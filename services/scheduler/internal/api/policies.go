package api

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type policies struct {
	coppicev1.UnimplementedPolicyServiceServer
	*Backend
}

func (p policies) SetPolicy(ctx context.Context, req *coppicev1.SetPolicyRequest) (*coppicev1.SetPolicyResponse, error) {
	kept, err := p.Sessions.SetPolicy(ctx, organisation(ctx), req)
	return &coppicev1.SetPolicyResponse{Policy: kept}, err
}

func (p policies) GetPolicy(ctx context.Context, req *coppicev1.GetPolicyRequest) (*coppicev1.GetPolicyResponse, error) {
	kept, err := p.Store.Policy(ctx, organisation(ctx), req.GetName())
	return &coppicev1.GetPolicyResponse{Policy: kept}, err
}

func (p policies) ListPolicies(ctx context.Context, req *coppicev1.ListPoliciesRequest) (*coppicev1.ListPoliciesResponse, error) {
	size, response := pageSize(req), &coppicev1.ListPoliciesResponse{}
	names, err := p.Store.PolicyNames(ctx, organisation(ctx), req.GetPageToken(), size+1)
	if len(names) > size {
		names, response.NextPageToken = names[:size], names[size-1]
	}
	for _, name := range names {
		kept, _, err := p.Store.PolicyAndRevision(ctx, organisation(ctx), name)
		if err != nil {
			return nil, err
		}
		if kept != nil {
			kept.Source = ""
			response.Policies = append(response.Policies, kept)
		}
	}
	return response, err
}

func (p policies) DeletePolicy(ctx context.Context, req *coppicev1.DeletePolicyRequest) (*coppicev1.DeletePolicyResponse, error) {
	return &coppicev1.DeletePolicyResponse{}, p.Sessions.DeletePolicy(ctx, organisation(ctx), req)
}

func (p policies) TestPolicy(ctx context.Context, req *coppicev1.TestPolicyRequest) (*coppicev1.TestPolicyResponse, error) {
	tried, err := p.toTest(ctx, req)
	if err != nil {
		return nil, err
	}
	decide := tried.DecideAsSession
	if req.GetCeiling() {
		decide = tried.DecideAsCeiling
	}
	return &coppicev1.TestPolicyResponse{Decision: decide(ctx, req.GetInput().AsMap())}, nil
}

func (p policies) toTest(ctx context.Context, req *coppicev1.TestPolicyRequest) (_ *policy.Policy, err error) {
	kept := &coppicev1.Policy{Source: req.GetSource()}
	switch {
	case req.GetName() != "":
		kept, err = p.Store.Policy(ctx, organisation(ctx), req.GetName())
	case req.GetPolicy() != nil && caller(ctx).GetRole() != coppicev1.Role_ROLE_ADMIN:
		// Rego has no memory cap, so an agent's key must not run its own here.
		err = status.Error(codes.PermissionDenied, "trying Rego that is not kept takes an admin's key: name a policy that is kept")
	case req.GetPolicy() != nil:
	case !req.GetCeiling():
		return policy.Builtin(), nil
	default:
		if kept, err = p.Store.Ceiling(ctx, organisation(ctx)); err == nil && kept == nil {
			err = status.Error(codes.NotFound, "the organisation has no ceiling: name a policy to try as one")
		}
	}
	if err != nil {
		return nil, err
	}
	return policy.Compile(ctx, kept.GetSource())
}

func (p policies) SetCeiling(ctx context.Context, req *coppicev1.SetCeilingRequest) (*coppicev1.SetCeilingResponse, error) {
	kept, err := p.Sessions.SetCeiling(ctx, organisation(ctx), req)
	return &coppicev1.SetCeilingResponse{Policy: kept}, err
}

func (p policies) GetCeiling(ctx context.Context, _ *coppicev1.GetCeilingRequest) (*coppicev1.GetCeilingResponse, error) {
	kept, err := p.Store.Ceiling(ctx, organisation(ctx))
	return &coppicev1.GetCeilingResponse{Policy: kept}, err
}

func (p policies) DeleteCeiling(ctx context.Context, req *coppicev1.DeleteCeilingRequest) (*coppicev1.DeleteCeilingResponse, error) {
	return &coppicev1.DeleteCeilingResponse{}, p.Sessions.DeleteCeiling(ctx, organisation(ctx), req)
}
