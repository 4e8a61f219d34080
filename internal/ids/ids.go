// Package ids generates ids: 20 lower-case letters and digits, of which the first three give the
// kind. An id is valid in a DNS label, a Redis key and a file name.
package ids

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"strings"
)

// Kind is the prefix that says what an id identifies.
type Kind string

// The kinds of id.
const (
	Session    Kind = "ses"
	Snapshot   Kind = "snp"
	DiskCopy   Kind = "tmp"
	Sandbox    Kind = "sbx"
	Process    Kind = "prc"
	Transfer   Kind = "xfr"
	Connection Kind = "con"
	Call       Kind = "cal"
	Scheduler  Kind = "sch"
	Approval   Kind = "apr"
	Key        Kind = "key"
	Token      Kind = "tok"
)

// StartProcess is the id of a template's start command.
const StartProcess = "start"

const (
	length   = 20
	alphabet = "0123456789abcdefghjkmnpqrstvwxyz"
)

var encoding = base32.NewEncoding(alphabet)

// New returns a random id.
func (k Kind) New() string {
	return k.For(rand.Text())
}

// For derives an id from a request id, so that a retry gets the same id. If requestID is empty, the
// id is random.
func (k Kind) For(requestID string) string {
	if requestID == "" {
		return k.New()
	}
	sum := sha256.Sum256([]byte(requestID))
	return (string(k) + encoding.EncodeToString(sum[:]))[:length]
}

// Is reports whether s has the shape of an id of this kind.
func (k Kind) Is(s string) bool {
	rest, ok := strings.CutPrefix(s, string(k))
	return ok && len(s) == length && strings.Trim(rest, alphabet) == ""
}
