// Package apikey generates the secrets of API keys and tokens, and derives their ids.
package apikey

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/textfile"
)

// OnBehalfOfHeader is the gRPC metadata with which the platform's key acts for another key, given
// by id. The call has no more rights than a session token of that key.
const OnBehalfOfHeader = "coppice-on-behalf-of"

const (
	keyPrefix   = "cpk_"
	tokenPrefix = "cpt_"
	// e2bPrefix replaces keyPrefix for E2B's older SDKs, which accept no other prefix.
	e2bPrefix = "e2b_"
	// minLength applies to keys read from files. Only a plain hash protects a key, so it must be
	// long.
	minLength = 32
)

// New returns a random secret for a key.
func New() string { return Derive(rand.Text(), rand.Text()) }

// NewToken returns a random secret for a token.
func NewToken() string { return tokenPrefix + New()[len(keyPrefix):] }

// Derive returns a key's secret computed from another secret and a salt.
func Derive(secret, salt string) string {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write([]byte(salt))
	return fmt.Sprintf("%s%.20x", keyPrefix, mac.Sum(nil))
}

// ID returns the id of a secret's key or token. The id does not reveal the secret.
func ID(secret string) string {
	if strings.HasPrefix(secret, tokenPrefix) {
		return ids.Token.For(secret)
	}
	return ids.Key.For(secret)
}

// ForE2B returns a key's secret in the form that E2B's SDKs expect.
func ForE2B(secret string) string { return swapPrefix(secret, keyPrefix, e2bPrefix) }

// FromE2B reverses ForE2B, and leaves any other secret as it is.
func FromE2B(secret string) string { return swapPrefix(secret, e2bPrefix, keyPrefix) }

func swapPrefix(secret, from, to string) string {
	if rest, ok := strings.CutPrefix(secret, from); ok {
		return to + rest
	}
	return secret
}

// The match runs to the end of the word. Otherwise it could stop inside the prefix of an adjacent
// secret, which starts with hex digits, and leave that secret visible.
var secretPattern = regexp.MustCompile("(" + keyPrefix + "|" + tokenPrefix + "|" + e2bPrefix + `)[0-9a-f]{8}\w*`)

// Mask hides the secrets of keys and tokens in a text.
func Mask(text string) string { return secretPattern.ReplaceAllString(text, "${1}…") }

// Read reads a secret from a file.
func Read(path string) (string, error) {
	data, err := textfile.Read(path)
	if err != nil {
		return "", err
	}
	words := strings.Fields(string(data))
	if len(words) != 1 || len(words[0]) < minLength || strings.HasPrefix(words[0], tokenPrefix) {
		return "", fmt.Errorf("%s must hold one random key of at least %d characters", path, minLength)
	}
	return words[0], nil
}
