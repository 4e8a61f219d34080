// Package apikey makes the secrets of API keys and tokens, and tells their ids.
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

// OnBehalfOf is the metadata by which the platform's key works in the name of the key
// with an id, with no more rights than a session token of that key has.
const OnBehalfOf = "coppice-on-behalf-of"

const (
	keyPrefix   = "cpk_"
	tokenPrefix = "cpt_"
	// e2bPrefix stands in for keyPrefix, since older SDKs of E2B's take no other.
	e2bPrefix = "e2b_"
	// minLength is for keys from files, which only a plain hash protects.
	minLength = 32
)

// New returns a key's secret.
func New() string { return Derive(rand.Text(), rand.Text()) }

// NewToken returns a token's secret.
func NewToken() string { return tokenPrefix + New()[len(keyPrefix):] }

// Derive returns a key's secret that follows from another and a salt.
func Derive(secret, salt string) string {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write([]byte(salt))
	return fmt.Sprintf("%s%.20x", keyPrefix, mac.Sum(nil))
}

// ID is the id of the key or token with a secret, which it does not give away.
func ID(secret string) string {
	if strings.HasPrefix(secret, tokenPrefix) {
		return ids.Token.For(secret)
	}
	return ids.Key.For(secret)
}

// ForE2B is a key's secret as E2B's SDKs are given it.
func ForE2B(secret string) string { return swapPrefix(secret, keyPrefix, e2bPrefix) }

// FromE2B reverses ForE2B, and leaves any other secret as it is.
func FromE2B(secret string) string { return swapPrefix(secret, e2bPrefix, keyPrefix) }

func swapPrefix(secret, from, to string) string {
	if rest, ok := strings.CutPrefix(secret, from); ok {
		return to + rest
	}
	return secret
}

// The match runs to the end of the word, since a second secret's prefix begins with hex digits.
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
