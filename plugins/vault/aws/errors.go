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

// The codes of the AWS errors that need handling other than UNAVAILABLE.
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

// badCredentialsCodes are the codes for credentials that are unknown, wrong or expired.
var badCredentialsCodes = []string{"UnrecognizedClientException", "InvalidClientTokenId", "InvalidSignatureException", "ExpiredTokenException"}

func errorCode(err error) string {
	if apiErr, ok := errors.AsType[smithy.APIError](err); ok {
		return apiErr.ErrorCode()
	}
	return ""
}

// redactingProvider hides the errors of a credentials provider. They may quote its output, and its
// "access denied" must not be mistaken for a key's.
type redactingProvider struct{ source aws.CredentialsProvider }

type credentialsError struct{ cause string }

func (e credentialsError) Error() string {
	return "no credentials (" + e.cause + "): check access_key_id, profile, env or the instance's role"
}

func (l redactingProvider) Retrieve(ctx context.Context) (aws.Credentials, error) {
	credentials, err := l.source.Retrieve(ctx)
	if err != nil {
		return credentials, credentialsError{cause: describe(err)}
	}
	return credentials, nil
}

// describe omits most of AWS's messages: the one for a bad signature contains the session token,
// and a validation error may contain a value.
func describe(err error) string {
	if failed, ok := errors.AsType[credentialsError](err); ok {
		return failed.Error()
	}
	if apiErr, ok := errors.AsType[smithy.APIError](err); ok {
		if apiErr.ErrorCode() == accessDenied {
			return fmt.Sprintf("%s %.500q", accessDenied, apiErr.ErrorMessage())
		}
		return fmt.Sprintf("%.80q", apiErr.ErrorCode())
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return "timed out"
	}
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return urlErr.Error()
	}
	return "no usable answer"
}

// toStatus converts an error that is not about a particular key or secret to the contract's error.
func toStatus(err error) error {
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
	if slices.Contains(badCredentialsCodes, errorCode(err)) {
		cause = vaultv1.Cause_CAUSE_LOGIN
	}
	return vault.Because(cause, status.Errorf(code, "%s: %s", what, describe(err)))
}

// pollUntil calls done until it returns true or ctx ends, to wait out AWS's eventual consistency.
func pollUntil(ctx context.Context, done func() bool) {
	for wait := firstWait; !done(); wait = min(2*wait, longestWait) {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}
