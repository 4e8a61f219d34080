package client

import (
	"context"
	"iter"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// ListOrganisations yields the organisations of every page.
func (c *Client) ListOrganisations(ctx context.Context, request *coppicev1.ListOrganisationsRequest) iter.Seq2[*coppicev1.Organisation, error] {
	return paged(ctx, request, c.Organisations.ListOrganisations, (*coppicev1.ListOrganisationsResponse).GetOrganisations)
}

// ListUsage yields the periods of every page.
func (c *Client) ListUsage(ctx context.Context, request *coppicev1.ListUsageRequest) iter.Seq2[*coppicev1.Usage, error] {
	return paged(ctx, request, c.Usage.ListUsage, (*coppicev1.ListUsageResponse).GetUsage)
}

// ListProjects yields the projects of every page.
func (c *Client) ListProjects(ctx context.Context, request *coppicev1.ListProjectsRequest) iter.Seq2[*coppicev1.Project, error] {
	return paged(ctx, request, c.Team.ListProjects, (*coppicev1.ListProjectsResponse).GetProjects)
}

// ListUsers yields the users of every page.
func (c *Client) ListUsers(ctx context.Context, request *coppicev1.ListUsersRequest) iter.Seq2[*coppicev1.User, error] {
	return paged(ctx, request, c.Team.ListUsers, (*coppicev1.ListUsersResponse).GetUsers)
}

// ListKeys yields the keys of every page.
func (c *Client) ListKeys(ctx context.Context, request *coppicev1.ListKeysRequest) iter.Seq2[*coppicev1.Key, error] {
	return paged(ctx, request, c.Keys.ListKeys, (*coppicev1.ListKeysResponse).GetKeys)
}
