package client

import (
	"context"
	"iter"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// ListSessions yields the sessions of every page. As in all lists, an error is
// the last thing yielded, and a nil request is an empty one.
func (c *Client) ListSessions(ctx context.Context, request *coppicev1.ListSessionsRequest) iter.Seq2[*coppicev1.Session, error] {
	return paged(ctx, request, c.Sessions.ListSessions, (*coppicev1.ListSessionsResponse).GetSessions)
}

// ListSnapshots yields the snapshots of every page.
func (c *Client) ListSnapshots(ctx context.Context, request *coppicev1.ListSnapshotsRequest) iter.Seq2[*coppicev1.Snapshot, error] {
	return paged(ctx, request, c.Snapshots.ListSnapshots, (*coppicev1.ListSnapshotsResponse).GetSnapshots)
}

// ListTemplates yields the templates of every page.
func (c *Client) ListTemplates(ctx context.Context, request *coppicev1.ListTemplatesRequest) iter.Seq2[*coppicev1.Template, error] {
	return paged(ctx, request, c.Templates.ListTemplates, (*coppicev1.ListTemplatesResponse).GetTemplates)
}

// ListProcesses yields the processes of every page.
func (c *Client) ListProcesses(ctx context.Context, request *coppicev1.ListProcessesRequest) iter.Seq2[*coppicev1.Process, error] {
	return paged(ctx, request, c.Processes.ListProcesses, (*coppicev1.ListProcessesResponse).GetProcesses)
}

// ListDirectory yields the entries of every page.
func (c *Client) ListDirectory(ctx context.Context, request *coppicev1.ListDirectoryRequest) iter.Seq2[*coppicev1.FileInfo, error] {
	return paged(ctx, request, c.Files.ListDirectory, (*coppicev1.ListDirectoryResponse).GetFiles)
}

// ListNodes yields the nodes of every page.
func (c *Client) ListNodes(ctx context.Context, request *coppicev1.ListNodesRequest) iter.Seq2[*coppicev1.Node, error] {
	return paged(ctx, request, c.Nodes.ListNodes, (*coppicev1.ListNodesResponse).GetNodes)
}

// ListPolicies lists the policies by name, without their source.
func (c *Client) ListPolicies(ctx context.Context, request *coppicev1.ListPoliciesRequest) iter.Seq2[*coppicev1.Policy, error] {
	return paged(ctx, request, c.Policies.ListPolicies, (*coppicev1.ListPoliciesResponse).GetPolicies)
}

// ListApprovals yields the approvals of every page.
func (c *Client) ListApprovals(ctx context.Context, request *coppicev1.ListApprovalsRequest) iter.Seq2[*coppicev1.Approval, error] {
	return paged(ctx, request, c.Approvals.ListApprovals, (*coppicev1.ListApprovalsResponse).GetApprovals)
}

// ListSecrets yields the secrets of every page.
func (c *Client) ListSecrets(ctx context.Context, request *coppicev1.ListSecretsRequest) iter.Seq2[*coppicev1.Secret, error] {
	return paged(ctx, request, c.Secrets.ListSecrets, (*coppicev1.ListSecretsResponse).GetSecrets)
}

// ListAuditRecords yields the records of every page.
func (c *Client) ListAuditRecords(ctx context.Context, request *coppicev1.ListAuditRecordsRequest) iter.Seq2[*coppicev1.AuditRecord, error] {
	return paged(ctx, request, c.Audit.ListAuditRecords, (*coppicev1.ListAuditRecordsResponse).GetRecords)
}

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

// Collect gathers what an iterator yields, up to its first error.
func Collect[Item any](items iter.Seq2[Item, error]) ([]Item, error) {
	var all []Item
	for item, err := range items {
		if err != nil {
			return all, err
		}
		all = append(all, item)
	}
	return all, nil
}

func paged[Request proto.Message, Page interface{ GetNextPageToken() string }, Item any](
	ctx context.Context, first Request,
	list func(context.Context, Request, ...grpc.CallOption) (Page, error), items func(Page) []*Item,
) iter.Seq2[*Item, error] {
	return func(yield func(*Item, error) bool) {
		for request := first; ; {
			page, err := list(ctx, request)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, item := range items(page) {
				if !yield(item, nil) {
					return
				}
			}
			if page.GetNextPageToken() == "" {
				return
			}
			request = withField(first, "page_token", page.GetNextPageToken())
		}
	}
}

// withField returns a copy of message, which may be nil, with one string set.
func withField[Message proto.Message](message Message, name protoreflect.Name, value string) Message {
	changed := message.ProtoReflect().New()
	proto.Merge(changed.Interface(), message)
	changed.Set(changed.Descriptor().Fields().ByName(name), protoreflect.ValueOfString(value))
	return changed.Interface().(Message)
}
