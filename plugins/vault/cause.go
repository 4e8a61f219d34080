package vault

import (
	"crypto/tls"
	"errors"

	"google.golang.org/grpc/status"

	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// Because adds a cause to one of the contract's errors.
func Because(cause vaultv1.Cause, err error) error {
	detailed, failure := status.Convert(err).WithDetails(&vaultv1.Failure{Cause: cause})
	if failure != nil {
		return err
	}
	return detailed.Err()
}

// CauseOf returns the cause that Because added to err.
func CauseOf(err error) vaultv1.Cause {
	for _, detail := range status.Convert(err).Details() {
		if failure, ok := detail.(*vaultv1.Failure); ok {
			return failure.GetCause()
		}
	}
	return vaultv1.Cause_CAUSE_UNSPECIFIED
}

// TransportCause returns the contract's cause for an HTTP client's error, if there is one.
func TransportCause(err error) vaultv1.Cause {
	if errors.As(err, new(*tls.CertificateVerificationError)) {
		return vaultv1.Cause_CAUSE_CERTIFICATE
	}
	return vaultv1.Cause_CAUSE_UNSPECIFIED
}
