package main

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// authorityPatience covers a restart of the credentials service.
const authorityPatience = 10 * time.Second

// authority returns a source of the certificate that guests must trust. It never
// changes, so the credentials service is needed only once.
func authority(credentials credentialsv1.GrantServiceClient) func(context.Context) ([]byte, error) {
	var known atomic.Pointer[credentialsv1.GetAuthorityResponse]
	return func(ctx context.Context) ([]byte, error) {
		if known.Load() != nil {
			return known.Load().GetCertificatePem(), nil
		}
		err := rpc.Retry(ctx, authorityPatience, func() error {
			reply, err := credentials.GetAuthority(ctx, &credentialsv1.GetAuthorityRequest{})
			if err == nil {
				known.Store(reply)
			}
			return err
		})
		if err != nil {
			return nil, status.Errorf(codes.Aborted, "get the gateway's certificate authority: %s", status.Convert(err).Message())
		}
		return known.Load().GetCertificatePem(), nil
	}
}
