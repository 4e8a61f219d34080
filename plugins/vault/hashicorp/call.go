package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/vault/api"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

const (
	// callTimeout covers a request with its retries.
	callTimeout  = 15 * time.Second
	maxReplySize = 64 << 20
	methodList   = "LIST"
)

type request struct {
	method, path string
	body         any
	// secret is the part of the body that must not appear in an error.
	secret string
}

var lookUpSelf = request{method: http.MethodGet, path: "auth/token/lookup-self"}

// responseError is an error response from a server.
type responseError struct {
	status int
	// fromVault is false for the error page of a proxy.
	fromVault bool
	message   string
	// validToken is set on a 403 that was caused by a policy, and not by an invalid token.
	validToken bool
}

func (r *responseError) Error() string {
	if !r.fromVault {
		return fmt.Sprintf("HTTP %d, from something other than Vault", r.status)
	}
	return fmt.Sprintf("HTTP %d %.300q", r.status, r.message)
}

func (r *responseError) contains(phrases ...string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(r.message, phrase) })
}

// isNotFound distinguishes an engine's "no such entry" from the 404 of a missing mount, which has a
// message.
func isNotFound(err error) bool {
	respErr, ok := errors.AsType[*responseError](err)
	return ok && respErr.fromVault && respErr.status == http.StatusNotFound && respErr.message == ""
}

// call sends a request, and decodes the response's body, if any, into reply. Its errors contain no
// secrets.
func (v *hashicorpVault) call(ctx context.Context, req request, reply any) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	token, err := v.currentToken()
	if err != nil {
		return err
	}
	err = v.send(ctx, token, req, reply)
	if respErr, ok := errors.AsType[*responseError](err); ok && respErr.status == http.StatusForbidden && respErr.contains("permission denied") {
		// Some servers use the same message for an expired token and a denied path, so test the
		// token.
		respErr.validToken = v.send(ctx, token, lookUpSelf, nil) == nil
	}
	return err
}

func (v *hashicorpVault) send(ctx context.Context, token string, req request, reply any) error {
	raw := v.client.NewRequest(req.method, "/v1/"+req.path)
	raw.ClientToken = token
	if req.method == methodList {
		// Proxies may not know the method.
		raw.Method = http.MethodGet
		raw.Params.Set("list", "true")
	}
	if req.body != nil {
		if err := raw.SetJSONBody(req.body); err != nil {
			return err
		}
	}
	response, err := v.client.RawRequestWithContext(ctx, raw) //nolint:staticcheck // Logical() takes any 404, even a missing mount's, for success.
	if response != nil {
		defer response.Body.Close()
	}
	if apiErr, ok := errors.AsType[*api.ResponseError](err); ok {
		return newResponseError(apiErr, response.Body, token, req.secret)
	}
	if err != nil || reply == nil || response.StatusCode == http.StatusNoContent {
		return err
	}
	if json.NewDecoder(io.LimitReader(response.Body, maxReplySize)).Decode(reply) != nil {
		return errors.New("the answer was cut short, or is not Vault's")
	}
	return nil
}

func newResponseError(apiErr *api.ResponseError, body io.Reader, hidden ...string) *responseError {
	// The 404 of a soft-deleted secret has a request id instead of errors.
	var envelope struct {
		Errors    []string `json:"errors"`
		RequestID string   `json:"request_id"`
	}
	if json.NewDecoder(body).Decode(&envelope) != nil || (envelope.Errors == nil && envelope.RequestID == "") {
		return &responseError{status: apiErr.StatusCode}
	}
	message := strings.Join(envelope.Errors, "; ")
	for _, text := range hidden {
		if text != "" {
			message = strings.ReplaceAll(message, text, "[hidden]")
		}
	}
	return &responseError{status: apiErr.StatusCode, fromVault: true, message: strings.Join(strings.Fields(message), " ")}
}

// unavailable converts an error that is not about a particular key or secret to the contract's
// error.
func (v *hashicorpVault) unavailable(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	advice, cause := "", vault.TransportCause(err)
	if respErr, ok := errors.AsType[*responseError](err); ok {
		switch {
		case respErr.validToken:
			advice = ": give the token's policy access to " + v.KVMount + "/ and " + v.TransitMount + "/"
		case respErr.status == http.StatusForbidden:
			advice, cause = ": the token may have expired or been revoked, so give the plugin a new one", vaultv1.Cause_CAUSE_LOGIN
		case respErr.status == http.StatusServiceUnavailable && respErr.contains("sealed"):
			cause = vaultv1.Cause_CAUSE_SEALED
		case respErr.status == http.StatusNotFound:
			advice = ": check address, namespace, kv_mount and transit_mount"
		}
	}
	return vault.Because(cause, status.Errorf(codes.Unavailable, "Vault at %s: %v%s", v.Address, err, advice))
}
