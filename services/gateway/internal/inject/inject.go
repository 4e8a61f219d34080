// Package inject puts secrets into a session's requests and takes them out of the
// responses.
package inject

import (
	"context"
	"net/http"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Refusal is why a request was not sent or its response not passed on, in words
// for the agent.
type Refusal struct {
	Status       int
	Rule, Reason string
}

func (r *Refusal) Error() string { return r.Reason }

// Session holds the secrets of one sandbox.
type Session struct{}

// New watches the secrets of the given names until Close.
func New(credentialsv1.GrantServiceClient, *credentialsv1.Subject, []string, func()) *Session {
	return &Session{}
}

// Close ends the watch.
func (s *Session) Close() {}

// Bindings are the places where the usable secrets may go.
func (s *Session) Bindings(context.Context) []*coppicev1.Binding { return nil }

// Exchange is one request and its response.
type Exchange struct{}

// Prepare puts secrets into a request that the policy has allowed.
func (s *Session) Prepare(*http.Request) (*Exchange, error) { return &Exchange{}, nil }

// Secrets names the secrets that the request carries.
func (e *Exchange) Secrets() []string { return nil }

// Scrub takes secrets out of the response.
func (e *Exchange) Scrub(*http.Response) error { return nil }
