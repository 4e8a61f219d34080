package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/vault/api"
)

const (
	maxTokenFileSize = 64 << 10
	// maxRenewalWait is how long a new token in the file may go unnoticed.
	maxRenewalWait = time.Minute
	renewalRetry   = 5 * time.Second
)

var tokenShape = regexp.MustCompile(`^[[:graph:]]+$`)

// currentToken reads the file each time, since an agent may have replaced it.
func (s *settings) currentToken() (string, error) {
	token, source := s.Token, "token"
	if s.TokenFile != "" {
		file, err := os.Open(s.TokenFile)
		if err != nil {
			return "", fmt.Errorf("token_file: %w", err)
		}
		defer file.Close()
		content, err := io.ReadAll(io.LimitReader(file, maxTokenFileSize+1))
		if err != nil {
			return "", fmt.Errorf("token_file: %w", err)
		}
		token, source = string(content), "the token_file "+s.TokenFile
	}
	trimmed := strings.TrimSpace(string(decodeText([]byte(token))))
	if len(token) > maxTokenFileSize || !tokenShape.MatchString(trimmed) {
		return "", fmt.Errorf("%s must hold one Vault token and nothing else", source)
	}
	return trimmed, nil
}

// keepTokenAlive renews the token for as long as the plugin runs. The library's
// LifetimeWatcher would hold on to one token, and stop when that runs out.
func (v *hashicorpVault) keepTokenAlive() {
	for failing := false; ; {
		wait, err := v.renewToken()
		if err != nil && !failing {
			slog.Warn("cannot renew the Vault token", "error", err)
		}
		failing = err != nil
		time.Sleep(wait)
	}
}

// renewToken returns how long to wait before the next renewal.
func (v *hashicorpVault) renewToken() (time.Duration, error) {
	var renewed struct{ Auth api.SecretAuth }
	err := v.call(context.Background(), request{method: http.MethodPost, path: "auth/token/renew-self"}, &renewed)
	if respErr, ok := errors.AsType[*responseError](err); ok && respErr.status == http.StatusBadRequest {
		return maxRenewalWait, nil // Root and batch tokens cannot be renewed.
	}
	if err != nil {
		return renewalRetry, err
	}
	lease := time.Duration(renewed.Auth.LeaseDuration) * time.Second
	return min(max(lease/3, time.Second), maxRenewalWait), nil
}
