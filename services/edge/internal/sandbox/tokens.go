package sandbox

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/apikey"
)

// maxKeys bounds Settings.Keys.
const maxKeys = 8

// Purpose is what a sandbox's token is for.
type Purpose string

// Access is for commands and file calls, and Traffic for private ports.
const (
	Access  Purpose = "access"
	Traffic Purpose = "traffic"
)

type keyIDKey struct{}

// WithKey makes the calls made with a context use a caller's key.
func WithKey(ctx context.Context, key string) context.Context {
	return client.WithAPIKey(context.WithValue(ctx, keyIDKey{}, apikey.ID(key)), key)
}

// OnBehalfOf makes the calls made with a context act for the key that a token was issued to. That
// key's role applies, the calls are audited as its own, and they end when it is revoked.
func OnBehalfOf(ctx context.Context, keyID string) context.Context {
	return metadata.AppendToOutgoingContext(context.WithValue(ctx, keyIDKey{}, keyID), apikey.OnBehalfOfHeader, keyID)
}

// KeyID returns the id of the key that a context's calls act for. It is empty for the edge's own
// key.
func KeyID(ctx context.Context) string {
	id, _ := ctx.Value(keyIDKey{}).(string)
	return id
}

// Sign derives a secret for a purpose and a subject.
func (all *Sandboxes) Sign(purpose, subject string) string {
	mac := hmac.New(sha256.New, all.Secret)
	fmt.Fprintf(mac, "%q %q", purpose, subject)
	return fmt.Sprintf("%x", mac.Sum(nil))
}

// Token returns the token that a key is issued for a sandbox.
func (all *Sandboxes) Token(purpose Purpose, sandboxID, keyID string) string {
	return keyID + "-" + all.Sign(string(purpose), sandboxID+" "+keyID)
}

// TokenKeyID returns the id of the key that a token was issued to, or "" if the token is not valid
// for the sandbox.
func (all *Sandboxes) TokenKeyID(purpose Purpose, sandboxID, token string) string {
	if keyID, _, _ := strings.Cut(token, "-"); EqualTokens(token, all.Token(purpose, sandboxID, keyID)) {
		return keyID
	}
	return ""
}

// EqualTokens compares tokens in constant time.
func EqualTokens(given, wanted string) bool { return hmac.Equal([]byte(given), []byte(wanted)) }

// addKey adds the caller's key to Settings.Keys, and reports whether it was missing.
func (s *Sandbox) addKey(ctx context.Context) bool {
	id := KeyID(ctx)
	if id == "" || slices.Contains(s.Settings.Keys, id) {
		return false
	}
	s.Settings.Keys = append([]string{id}, s.Settings.Keys[:min(len(s.Settings.Keys), maxKeys-1)]...)
	return true
}
