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

// WithKey has the calls made with a context carry a caller's key.
func WithKey(ctx context.Context, key string) context.Context {
	return client.WithAPIKey(context.WithValue(ctx, keyIDKey{}, apikey.ID(key)), key)
}

// OnBehalfOf has them work in the name of the key that was given a token. So its role holds
// for them, they are recorded as its own, and they end with it.
func OnBehalfOf(ctx context.Context, keyID string) context.Context {
	return metadata.AppendToOutgoingContext(context.WithValue(ctx, keyIDKey{}, keyID), apikey.OnBehalfOfHeader, keyID)
}

// KeyID says whose key a context's calls are made for. It is empty for the edge's own.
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

// Token is the one that a key is given for a sandbox.
func (all *Sandboxes) Token(purpose Purpose, sandboxID, keyID string) string {
	return keyID + "-" + all.Sign(string(purpose), sandboxID+" "+keyID)
}

// Holder is the id of the key that was given a token. It is empty for one that is not the sandbox's.
func (all *Sandboxes) Holder(purpose Purpose, sandboxID, token string) string {
	if keyID, _, _ := strings.Cut(token, "-"); Same(token, all.Token(purpose, sandboxID, keyID)) {
		return keyID
	}
	return ""
}

// Same compares a token in constant time.
func Same(given, wanted string) bool { return hmac.Equal([]byte(given), []byte(wanted)) }

// noteKey adds a caller's key to the sandbox's, and reports whether it is new there.
func (s *Sandbox) noteKey(ctx context.Context) bool {
	id := KeyID(ctx)
	if id == "" || slices.Contains(s.Settings.Keys, id) {
		return false
	}
	s.Settings.Keys = append([]string{id}, s.Settings.Keys[:min(len(s.Settings.Keys), maxKeys-1)]...)
	return true
}
