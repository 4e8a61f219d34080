package main

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/retry"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// caRetryTimeout is long enough for a restart of the credentials service.
const caRetryTimeout = 10 * time.Second

// cachedCACertificate returns a function that gets the gateway's CA certificate. The
// certificate never changes, so the credentials service is called only once.
func cachedCACertificate(credentials credentialsv1.GrantServiceClient) func(context.Context) ([]byte, error) {
	var cached atomic.Pointer[credentialsv1.GetAuthorityResponse]
	return func(ctx context.Context) ([]byte, error) {
		if cached.Load() != nil {
			return cached.Load().GetCertificatePem(), nil
		}
		err := retry.WhileUnavailable(ctx, caRetryTimeout, func() error {
			reply, err := credentials.GetAuthority(ctx, &credentialsv1.GetAuthorityRequest{})
			if err == nil {
				cached.Store(reply)
			}
			return err
		})
		if err != nil {
			return nil, status.Errorf(codes.Aborted, "get the gateway's certificate authority: %s", status.Convert(err).Message())
		}
		return cached.Load().GetCertificatePem(), nil
	}
}
