package keyservice

import (
	"cmp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// Failure says why a key could not be used. It never contains text from the key service.
type Failure struct {
	Reason string
	// Revoked means that the key service has refused this particular key. Otherwise the key's state is
	// unknown.
	Revoked bool
	// LoginRefused means that the key service has rejected the credentials.
	LoginRefused bool
}

func (f *Failure) Error() string { return f.Reason }

// ErrInvalidResponse is a response that no working key service would give.
var ErrInvalidResponse = &Failure{Reason: "the key service's response is not valid"}

var causes = map[vaultv1.Cause]string{
	vaultv1.Cause_CAUSE_DISABLED:    "the key is disabled, or awaits deletion",
	vaultv1.Cause_CAUSE_DENIED:      "a policy denies the key to these credentials",
	vaultv1.Cause_CAUSE_ABSENT:      "the key service has no such key",
	vaultv1.Cause_CAUSE_RETIRED:     "the key's min_decryption_version is past the version in use",
	vaultv1.Cause_CAUSE_LOGIN:       "the key service refuses the credentials, which are wrong, have expired or were withdrawn, or are a Vault token without the default policy",
	vaultv1.Cause_CAUSE_SEALED:      "the key service is sealed",
	vaultv1.Cause_CAUSE_CERTIFICATE: "the key service's certificate has expired, is for another name or is from an unknown authority",
}

// classify turns a plugin's error into a Failure, using only its code and cause. dialError is why the last
// connection failed, if it did.
func classify(err error, dialError string) error {
	cause := vault.CauseOf(err)
	switch code := status.Code(err); {
	case err == nil:
		return nil
	case code == codes.FailedPrecondition:
		return &Failure{Reason: cmp.Or(causes[cause], "the key service refuses the key"), Revoked: true}
	case code == codes.DataLoss:
		return &Failure{Reason: "another key has taken the key's name", Revoked: true}
	case code == codes.InvalidArgument:
		return &Failure{Reason: "the key is not of a kind that can wrap data keys: it must be a symmetric one with authenticated encryption"}
	case causes[cause] != "":
		return &Failure{Reason: causes[cause], LoginRefused: cause == vaultv1.Cause_CAUSE_LOGIN}
	case dialError != "":
		return &Failure{Reason: "the key service cannot be reached: " + dialError}
	case code == codes.DeadlineExceeded:
		return &Failure{Reason: "the key service did not answer in time"}
	default:
		return &Failure{Reason: "the key service answered with an error, or is not one, or has nothing at that mount"}
	}
}
