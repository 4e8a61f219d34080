package main

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/smithy-go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

const (
	// callTimeout covers one call of the contract, with its retries and waits.
	callTimeout = 30 * time.Second
	firstWait   = 100 * time.Millisecond
	longestWait = 2 * time.Second
)

// The codes of the errors that call for more than UNAVAILABLE.
const (
	accessDenied      = "AccessDeniedException"
	limitExceeded     = "LimitExceededException"
	secretNotFound    = "ResourceNotFoundException"
	secretExists      = "ResourceExistsException"
	invalidRequest    = "InvalidRequestException"
	invalidNextToken  = "InvalidNextTokenException"
	keyNotFound       = "NotFoundException"
	keyDisabled       = "DisabledException"
	aliasExists       = "AlreadyExistsException"
	invalidCiphertext = "InvalidCiphertextException"
	incorrectKey      = "IncorrectKeyException"
)

// badLogins are the codes for credentials that are unknown, wrong or expired.
var badLogins = []string{"UnrecognizedClientException", "InvalidClientTokenId", "InvalidSignatureException", "ExpiredTokenException"}

func errorCode(err error) string {
	if answered, ok := errors.AsType[smithy.APIError](err); ok {
		return answered.ErrorCode()
	}
	return ""
}

// login hides the errors of a source of credentials. They may quote what it
// printed, and its "access denied" must not be taken for a key's.
type login struct{ source aws.CredentialsProvider }

type loginError struct{ cause string }

func (e loginError) Error() string {
	return "no credentials (" + e.cause + "): check access_key_id, profile, env or the instance's role"
}

func (l login) Retrieve(ctx context.Context) (aws.Credentials, error) {
	credentials, err := l.source.Retrieve(ctx)
	if err != nil {
		return credentials, loginError{cause: describe(err)}
	}
	return credentials, nil
}

// describe leaves out most of AWS's messages: a bad signature's repeats the
// session token, and a validation error's may repeat a value.
func describe(err error) string {
	if failed, ok := errors.AsType[loginError](err); ok {
		return failed.Error()
	}
	if answered, ok := errors.AsType[smithy.APIError](err); ok {
		if answered.ErrorCode() == accessDenied {
			return fmt.Sprintf("%s %.500q", accessDenied, answered.ErrorMessage())
		}
		return fmt.Sprintf("%.80q", answered.ErrorCode())
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return "timed out"
	}
	if unreached, ok := errors.AsType[*url.Error](err); ok {
		return unreached.Error()
	}
	return "no usable answer"
}

// failure is the contract's error for all that says nothing of a key or secret.
func failure(err error) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	code, what := codes.Unavailable, "AWS"
	if errorCode(err) == limitExceeded {
		code = codes.ResourceExhausted
	}
	if operation, ok := errors.AsType[*smithy.OperationError](err); ok {
		what += " " + operation.Service() + " " + operation.Operation()
	}
	cause := vault.TransportCause(err)
	if slices.Contains(badLogins, errorCode(err)) {
		cause = vaultv1.Cause_CAUSE_LOGIN
	}
	return vault.Because(cause, status.Errorf(code, "%s: %s", what, describe(err)))
}

// until repeats a step, for as long as ctx lasts, while AWS catches up with a change.
func until(ctx context.Context, done func() bool) {
	for wait := firstWait; !done(); wait = min(2*wait, longestWait) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}
