package envd

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

// These bound the work that requests with no key can cause.
const (
	listEvery = 250 * time.Millisecond
	maxSigned = 4096
)

// known is the sandboxes' tokens by id, for the signed URLs that name no sandbox.
type known struct {
	mu     sync.Mutex
	tokens map[string]string
	listed time.Time
}

// tokensSince returns the tokens as they were at some time after one.
func (s *Server) tokensSince(ctx context.Context, since time.Time) (map[string]string, error) {
	k := &s.known
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.listed.Before(since) {
		return k.tokens, nil
	}
	time.Sleep(listEvery - time.Since(k.listed))
	began, tokens := time.Now(), map[string]string{}
	for session, err := range s.api.ListSessions(ctx, &coppicev1.ListSessionsRequest{PageSize: 1000}) {
		if err != nil {
			return nil, err
		}
		tokens[session.GetId()] = s.sandboxes.AccessToken(session.GetId())
	}
	k.tokens, k.listed = tokens, began
	return tokens, nil
}

// signedFor returns the sandbox that has signed a request's URL. If id is set, no other may have.
func (s *Server) signedFor(r *http.Request, id string) (string, error) {
	query, operation, arrived := r.URL.Query(), "write", time.Now()
	if r.Method != http.MethodPost {
		operation = "read"
	}
	expiry := query.Get("signature_expiration")
	signs := func(token string) bool {
		fields := []string{query.Get("path"), operation, query.Get("username"), token}
		if expiry != "" {
			fields = append(fields, expiry)
		}
		sum := sha256.Sum256([]byte(strings.Join(fields, ":")))
		return sandbox.Same(query.Get("signature"), "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	}
	if !query.Has("signature") {
		return "", status.Error(codes.Unauthenticated, "missing signature query parameter")
	}
	if len(query.Get("path")+query.Get("username")+expiry) > maxSigned {
		return "", status.Error(codes.InvalidArgument, "the path is too long")
	}
	// First among those that were there before, and then among all.
	for _, since := range []time.Time{{}, arrived} {
		tokens, err := map[string]string{id: s.sandboxes.AccessToken(id)}, error(nil)
		if id == "" {
			tokens, err = s.tokensSince(r.Context(), since)
		}
		if err != nil {
			return "", err
		}
		for id, token := range tokens {
			if !signs(token) {
				continue
			}
			if seconds, err := strconv.ParseInt(expiry, 10, 64); expiry != "" && (err != nil || seconds < arrived.Unix()) {
				return "", status.Error(codes.Unauthenticated, "signature is already expired")
			}
			return id, nil
		}
	}
	return "", status.Error(codes.Unauthenticated, "invalid signature")
}
