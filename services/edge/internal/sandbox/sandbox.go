// Package sandbox is a session as E2B's API has it. What the session has no field for is
// in an annotation, so the edge keeps nothing of it.
package sandbox

import (
	"context"
	"encoding/json"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// EnvdVersion is the lowest with which the SDKs use all that the edge has.
	EnvdVersion = "0.6.4"
	// NotFound is the text by which they know that a sandbox is gone.
	NotFound = "The sandbox was not found"

	annotation      = "e2b"
	settingsVersion = 1
)

// Sandboxes reaches sessions with the key in a call's context, or else the edge's own.
type Sandboxes struct {
	Client *client.Client
	Domain string
	// Secret is what tokens are derived from. They are stored nowhere, and a fork has its own.
	Secret []byte

	turns turns
}

// Sandbox is a session.
type Sandbox struct {
	*coppicev1.Session
	// Settings is nil unless it was made through E2B's API.
	Settings *Settings
	all      *Sandboxes
}

// Settings is the annotation. It is a stored format.
type Settings struct {
	Version int `json:"version"`
	// Template is the name that it was made with.
	Template string `json:"template"`
	// Timeout is the first, in seconds.
	Timeout    int64 `json:"timeout"`
	AutoPause  bool  `json:"auto_pause,omitempty"`
	AutoResume bool  `json:"auto_resume,omitempty"`
	// ForgetAtTimeout has the memory of an automatic pause left aside, and Forget that of the present one.
	ForgetAtTimeout bool    `json:"forget_at_timeout,omitempty"`
	Forget          *bool   `json:"forget,omitempty"`
	Internet        *bool   `json:"internet,omitempty"`
	Network         Network `json:"network"`
	// Keys has the ids of the last keys that were given its tokens, which may sign URLs.
	Keys []string `json:"keys,omitempty"`
}

func (s Settings) annotations(others map[string]string) map[string]string {
	s.Version = settingsVersion
	text, _ := json.Marshal(s) // It is plain data.
	all := map[string]string{annotation: string(text)}
	for key, value := range others {
		if key != annotation {
			all[key] = value
		}
	}
	return all
}

// Of reads a session's annotation.
func (all *Sandboxes) Of(session *coppicev1.Session) (*Sandbox, error) {
	s := &Sandbox{Session: session, all: all}
	if text, ok := session.GetAnnotations()[annotation]; ok {
		if err := json.Unmarshal([]byte(text), &s.Settings); err != nil || s.Settings == nil || s.Settings.Version != settingsVersion {
			return nil, status.Errorf(codes.FailedPrecondition, "the annotation %q of session %s is not one that this edge can read", annotation, session.GetId())
		}
	}
	return s, nil
}

// Session finds any session by its id.
func (all *Sandboxes) Session(ctx context.Context, id string) (*Sandbox, error) {
	if !ids.Session.Is(id) {
		// The key is checked all the same.
		id = ids.Session.New()
	}
	found, err := all.Client.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: id})
	if status.Code(err) == codes.NotFound {
		return nil, status.Error(codes.NotFound, NotFound)
	} else if err != nil {
		return nil, err
	}
	return all.Of(found.GetSession())
}

// Find finds one that was made through E2B's API. Its timeouts would delete any other.
func (all *Sandboxes) Find(ctx context.Context, id string) (*Sandbox, error) {
	s, err := all.Session(ctx, id)
	if err == nil && s.Settings == nil {
		return nil, status.Errorf(codes.NotFound, "%s: session %s was not made through E2B's API", NotFound, id)
	}
	return s, err
}

// OwnEnv is what E2B sets for every command.
func (s *Sandbox) OwnEnv() map[string]string {
	return map[string]string{"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": s.GetId(), "E2B_TEMPLATE_ID": s.Settings.Template}
}
