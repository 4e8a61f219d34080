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

// known is the sandboxes' tokens, for the signed URLs that name no sandbox.
type known struct {
	mu     sync.Mutex
	tokens map[holding]string
	listed time.Time
}

// tokensSince returns the tokens as they were at some time after one.
func (s *Server) tokensSince(ctx context.Context, since time.Time) (map[holding]string, error) {
	k := &s.known
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.listed.Before(since) {
		return k.tokens, nil
	}
	time.Sleep(listEvery - time.Since(k.listed))
	began, tokens := time.Now(), map[holding]string{}
	for session, err := range s.api.ListSessions(ctx, &coppicev1.ListSessionsRequest{PageSize: 1000}) {
		if err != nil {
			return nil, err
		}
		if one, err := s.sandboxes.Of(session); err == nil {
			s.addTokens(tokens, one)
		}
	}
	k.tokens, k.listed = tokens, began
	return tokens, nil
}

func (s *Server) addTokens(tokens map[holding]string, one *sandbox.Sandbox) {
	if one.Settings == nil {
		return
	}
	for _, keyID := range one.Settings.Keys {
		tokens[holding{one.GetId(), keyID}] = s.sandboxes.Token(sandbox.Access, one.GetId(), keyID)
	}
}

// tokensOf is tokensSince for one sandbox, or without an id for all.
func (s *Server) tokensOf(ctx context.Context, id string, since time.Time) (map[holding]string, error) {
	if id == "" {
		return s.tokensSince(ctx, since)
	}
	tokens := map[holding]string{}
	one, err := s.sandboxes.Find(ctx, id)
	if err == nil {
		s.addTokens(tokens, one)
	} else if status.Code(err) != codes.NotFound {
		return nil, err
	}
	return tokens, nil
}

// signedFor returns whose token has signed a request's URL. If id is set, it must be that sandbox's.
func (s *Server) signedFor(r *http.Request, id string) (holding, error) {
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
		return holding{}, status.Error(codes.Unauthenticated, "missing signature query parameter")
	}
	if len(query.Get("path")+query.Get("username")+expiry) > maxSigned {
		return holding{}, status.Error(codes.InvalidArgument, "the path is too long")
	}
	// First among those that were there before, and then among all.
	for _, since := range []time.Time{{}, arrived} {
		tokens, err := s.tokensOf(r.Context(), id, since)
		if err != nil {
			return holding{}, err
		}
		for held, token := range tokens {
			if !signs(token) {
				continue
			}
			if seconds, err := strconv.ParseInt(expiry, 10, 64); expiry != "" && (err != nil || seconds < arrived.Unix()) {
				return holding{}, status.Error(codes.Unauthenticated, "signature is already expired")
			}
			return held, nil
		}
	}
	return holding{}, status.Error(codes.Unauthenticated, "invalid signature")
}
