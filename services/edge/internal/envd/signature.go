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

// These limit the work that unauthenticated requests can cause.
const (
	listEvery = 250 * time.Millisecond
	maxSigned = 4096
)

// tokenCache holds all sandboxes' tokens, to verify signed URLs that name no sandbox.
type tokenCache struct {
	mu     sync.Mutex
	tokens map[tokenOwner]string
	listed time.Time
}

// tokensSince returns all tokens, and refreshes the cache if it is older than since.
func (s *Server) tokensSince(ctx context.Context, since time.Time) (map[tokenOwner]string, error) {
	cache := &s.tokens
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if !cache.listed.Before(since) {
		return cache.tokens, nil
	}
	time.Sleep(listEvery - time.Since(cache.listed))
	began, tokens := time.Now(), map[tokenOwner]string{}
	for session, err := range s.api.ListSessions(ctx, &coppicev1.ListSessionsRequest{PageSize: 1000}) {
		if err != nil {
			return nil, err
		}
		if one, err := s.sandboxes.Of(session); err == nil {
			s.addTokens(tokens, one)
		}
	}
	cache.tokens, cache.listed = tokens, began
	return tokens, nil
}

func (s *Server) addTokens(tokens map[tokenOwner]string, one *sandbox.Sandbox) {
	if one.Settings == nil {
		return
	}
	for _, keyID := range one.Settings.Keys {
		tokens[tokenOwner{one.GetId(), keyID}] = s.sandboxes.Token(sandbox.Access, one.GetId(), keyID)
	}
}

// tokensOf returns one sandbox's tokens, or if id is empty, those of all sandboxes.
func (s *Server) tokensOf(ctx context.Context, id string, since time.Time) (map[tokenOwner]string, error) {
	if id == "" {
		return s.tokensSince(ctx, since)
	}
	tokens := map[tokenOwner]string{}
	one, err := s.sandboxes.Find(ctx, id)
	if err == nil {
		s.addTokens(tokens, one)
	} else if status.Code(err) != codes.NotFound {
		return nil, err
	}
	return tokens, nil
}

// verifySignature returns the owner of the token that signed a request's URL. If id is set, the
// token must be that sandbox's.
func (s *Server) verifySignature(r *http.Request, id string) (tokenOwner, error) {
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
		return sandbox.EqualTokens(query.Get("signature"), "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	}
	if !query.Has("signature") {
		return tokenOwner{}, status.Error(codes.Unauthenticated, "missing signature query parameter")
	}
	if len(query.Get("path")+query.Get("username")+expiry) > maxSigned {
		return tokenOwner{}, status.Error(codes.InvalidArgument, "the path is too long")
	}
	// Try the cached tokens first, and then fresh ones.
	for _, since := range []time.Time{{}, arrived} {
		tokens, err := s.tokensOf(r.Context(), id, since)
		if err != nil {
			return tokenOwner{}, err
		}
		for owner, token := range tokens {
			if !signs(token) {
				continue
			}
			if seconds, err := strconv.ParseInt(expiry, 10, 64); expiry != "" && (err != nil || seconds < arrived.Unix()) {
				return tokenOwner{}, status.Error(codes.Unauthenticated, "signature is already expired")
			}
			return owner, nil
		}
	}
	return tokenOwner{}, status.Error(codes.Unauthenticated, "invalid signature")
}
