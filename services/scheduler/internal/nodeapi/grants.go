package nodeapi

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// recheckInterval is how long a watch may stay open after its session has left the node. The watch
// receives no new value in that time.
const recheckInterval = 10 * time.Second

// grants forwards a gateway's calls to the credentials service, for the sessions on the gateway's
// node. A session's identity and grants come from its record, never from the gateway.
type grants struct {
	credentialsv1.UnimplementedGrantServiceServer
	*Backend
	service credentialsv1.GrantServiceClient
}

func (g grants) session(ctx context.Context, claimed *credentialsv1.Subject) (*store.Session, error) {
	return g.sessionOnCallersNode(ctx, claimed.GetOrganisation(), claimed.GetSessionId())
}

func (g grants) WatchGrants(req *credentialsv1.WatchGrantsRequest, stream grpc.ServerStreamingServer[credentialsv1.WatchGrantsResponse]) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	claimed := req.GetSubject()
	check := func() (*store.Session, error) {
		if err := g.authorize(ctx, credentialsv1.GrantService_WatchGrants_FullMethodName); err != nil {
			return nil, err
		}
		return g.session(ctx, claimed)
	}
	session, err := check()
	if err != nil {
		return err
	}
	go func() {
		for rpc.Sleep(ctx, recheckInterval) == nil {
			if _, err := check(); status.Code(err) == codes.PermissionDenied {
				end(err)
			}
		}
	}()
	req.Subject = policies.Subject(session)
	watch, err := g.service.WatchGrants(ctx, req)
	for err == nil {
		var update *credentialsv1.WatchGrantsResponse
		if update, err = watch.Recv(); err != nil {
			break
		}
		if session, err = check(); err != nil {
			break
		}
		update.Grants = slices.DeleteFunc(update.Grants, func(grant *credentialsv1.Grant) bool {
			return !slices.Contains(session.GetEgress().GetSecrets(), grant.GetSecret().GetName())
		})
		err = stream.Send(update)
	}
	return cmp.Or(context.Cause(ctx), err)
}

func (g grants) GetAuthority(ctx context.Context, req *credentialsv1.GetAuthorityRequest) (*credentialsv1.GetAuthorityResponse, error) {
	if err := requireAccess(ctx, !req.GetWithKey() || mtls.Caller(ctx).Role == mtls.Gateway, nil, "the gateway's key"); err != nil {
		return nil, err
	}
	return g.service.GetAuthority(ctx, req)
}

// checkHosted is the weaker check for calls that reveal nothing, and that may arrive after a
// session has left the node.
func (g grants) checkHosted(ctx context.Context, org string) error {
	hosted, err := g.Store.HasHosted(ctx, org, mtls.Caller(ctx).Node)
	return requireAccess(ctx, hosted, err, "the organisation "+org)
}

func (g grants) UseSecret(ctx context.Context, req *credentialsv1.UseSecretRequest) (*credentialsv1.UseSecretResponse, error) {
	if err := g.checkHosted(ctx, req.GetOrganisation()); err != nil {
		return nil, err
	}
	return g.service.UseSecret(ctx, req)
}
