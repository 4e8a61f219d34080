package foreign

import (
	"cmp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// Failure is why a key could not be used, in words that no server has chosen.
type Failure struct {
	Why string
	// Revoked says that the key service has refused this very key. Otherwise nothing is
	// known of it.
	Revoked bool
	// Login says that the credentials were refused.
	Login bool
}

func (f *Failure) Error() string { return f.Why }

// ErrNonsense is an answer that no working key service would give.
var ErrNonsense = &Failure{Why: "the key service's answer makes no sense"}

var causes = map[vaultv1.Cause]string{
	vaultv1.Cause_CAUSE_DISABLED:    "the key is disabled, or awaits deletion",
	vaultv1.Cause_CAUSE_DENIED:      "a policy denies the key to these credentials",
	vaultv1.Cause_CAUSE_ABSENT:      "the key service has no such key",
	vaultv1.Cause_CAUSE_RETIRED:     "the key's min_decryption_version is past the version in use",
	vaultv1.Cause_CAUSE_LOGIN:       "the key service refuses the credentials, which are wrong, have expired or were withdrawn, or are a Vault token without the default policy",
	vaultv1.Cause_CAUSE_SEALED:      "the key service is sealed",
	vaultv1.Cause_CAUSE_CERTIFICATE: "the key service's certificate has expired, is for another name or is from an unknown authority",
}

// explain takes only the code and the cause of a plugin's error. undialled is why the
// last connection could not be made, if so.
func explain(err error, undialled string) error {
	cause := vault.CauseOf(err)
	switch code := status.Code(err); {
	case err == nil:
		return nil
	case code == codes.FailedPrecondition:
		return &Failure{Why: cmp.Or(causes[cause], "the key service refuses the key"), Revoked: true}
	case code == codes.DataLoss:
		return &Failure{Why: "another key has taken the key's name", Revoked: true}
	case code == codes.InvalidArgument:
		return &Failure{Why: "the key is not of a kind that can wrap data keys: it must be a symmetric one with authenticated encryption"}
	case causes[cause] != "":
		return &Failure{Why: causes[cause], Login: cause == vaultv1.Cause_CAUSE_LOGIN}
	case undialled != "":
		return &Failure{Why: "the key service cannot be reached: " + undialled}
	case code == codes.DeadlineExceeded:
		return &Failure{Why: "the key service did not answer in time"}
	default:
		return &Failure{Why: "the key service answered with an error, or is not one, or has nothing at that mount"}
	}
}
