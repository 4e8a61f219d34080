// Package sandbox presents a session as an E2B sandbox. Settings that a session has no field for
// are kept in an annotation, so the edge stores nothing itself.
package sandbox

import (
	"context"
	"encoding/json"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// EnvdVersion is the lowest version with which the SDKs use every feature that the edge
	// supports.
	EnvdVersion = "0.6.4"
	// NotFound is the message by which the SDKs recognise that a sandbox no longer exists.
	NotFound = "The sandbox was not found"

	annotation      = "e2b"
	settingsVersion = 1
)

// Sandboxes accesses sessions with the key in a call's context, or else with the edge's own.
type Sandboxes struct {
	Client *client.Client
	Domain string
	// Secret is the key from which tokens are derived. Tokens are not stored, and a fork has its
	// own.
	Secret []byte

	locks keyedMutex
}

// Sandbox is a session, with its E2B settings.
type Sandbox struct {
	*coppicev1.Session
	// Settings is nil unless the session was created through E2B's API.
	Settings *Settings
	all      *Sandboxes
}

// Settings is the annotation. It is a stored format.
type Settings struct {
	Version int `json:"version"`
	// Template is the name of the template as the caller gave it.
	Template string `json:"template"`
	// Timeout is the initial timeout, in seconds.
	Timeout    int64 `json:"timeout"`
	AutoPause  bool  `json:"auto_pause,omitempty"`
	AutoResume bool  `json:"auto_resume,omitempty"`
	// DiskOnlyAtTimeout discards the memory when resuming from an automatic pause. DiskOnly
	// overrides it for the current pause.
	DiskOnlyAtTimeout bool    `json:"forget_at_timeout,omitempty"`
	DiskOnly          *bool   `json:"forget,omitempty"`
	Internet          *bool   `json:"internet,omitempty"`
	Network           Network `json:"network"`
	// Keys holds the ids of the most recent keys that were issued tokens. Those tokens may sign
	// URLs.
	Keys []string `json:"keys,omitempty"`
}

func (s Settings) annotations(others map[string]string) map[string]string {
	s.Version = settingsVersion
	text, _ := json.Marshal(s) // Plain data always encodes.
	all := map[string]string{annotation: string(text)}
	for key, value := range others {
		if key != annotation {
			all[key] = value
		}
	}
	return all
}

// Of wraps a session, and decodes its annotation.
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
		// Make the call anyway, so that the key is checked.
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

// Find is like Session, but finds only sessions created through E2B's API. E2B's timeouts would
// delete other sessions.
func (all *Sandboxes) Find(ctx context.Context, id string) (*Sandbox, error) {
	s, err := all.Session(ctx, id)
	if err == nil && s.Settings == nil {
		return nil, status.Errorf(codes.NotFound, "%s: session %s was not made through E2B's API", NotFound, id)
	}
	return s, err
}

// E2BEnv returns the variables that E2B sets for every command.
func (s *Sandbox) E2BEnv() map[string]string {
	return map[string]string{"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": s.GetId(), "E2B_TEMPLATE_ID": s.Settings.Template}
}

// IsFrom reports whether the sandbox was created from NAME:TAG, or from any tag or build of a bare NAME.
func (s *Sandbox) IsFrom(template string) bool {
	own := TemplateName(s.Settings.Template)
	return own == TemplateName(template) || strings.HasPrefix(own, strings.ToLower(template)+":")
}
