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
	tried, source := policy.Builtin(), req.GetSource()
	if req.GetName() != "" {
		kept, err := p.Store.Policy(ctx, organisation(ctx), req.GetName())
		if err != nil {
			return nil, err
		}
		source = kept.GetSource()
	}
	if req.GetPolicy() != nil {
		var err error
		if tried, err = policy.Compile(ctx, source); err != nil {
			return nil, status.Error(codes.InvalidArgument, status.Convert(err).Message())
		}
	}
	return &coppicev1.TestPolicyResponse{Decision: tried.Decide(ctx, req.GetInput().AsMap())}, nil
}
