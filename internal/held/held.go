// Package held words a request that waits for approval: what people see of it, and
// what makes another request the same.
package held

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/placeholder"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The rules of the decisions that end a wait.
const (
	ApprovedRule = "approved"
	DeniedRule   = "approval-denied"
	ExpiredRule  = "approval-expired"
	// LimitRule is the rule that only so many requests may wait.
	LimitRule = "approval-limit"
	// UnaskedRule answers an Ask with no digest, which no approval for the session covers.
	UnaskedRule = "unasked"
)

// The limits on what is shown, in bytes.
const (
	maxLine    = 300
	maxDetail  = 16 << 10
	maxDetails = 32 << 10
	// overscan lets a secret that a cut would split be seen whole.
	overscan = 1 << 10
)

// telling are the endings of names that mark a credential.
const telling = `(?:password|passwd|secret|token|(?:api|access|secret)[_-]?key|authorization)`

var (
	placeholders = regexp.MustCompile(placeholder.Prefix + `[0-9a-f]{32}`)
	// credential matches only the characters of tokens, so that a mask hides no code.
	credential  = regexp.MustCompile(`(?i)(` + telling + `\\?["']?\s?[:=]\s?\\?["']?(?:(?:bearer|basic|token) )?|--(?:\w+-)*` + telling + ` ["']?)[\w+%][\w.~+/=%-]*`)
	urlPassword = regexp.MustCompile(`(://[\w.~+%-]*:)[\w.~+=%-]+@`)
)

// Ask is a question for a person, as it is put together.
type Ask struct {
	*gatewayv1.Ask
	shown int
}

// New begins a question. The claim names this one attempt at the request.
func New(claim string) *Ask {
	return &Ask{Ask: &gatewayv1.Ask{Claim: claim, Request: &coppicev1.HeldRequest{}}}
}

// Sum says in a line what the request is.
func (a *Ask) Sum(kind coppicev1.HeldKind, summary string) {
	a.Request.Kind, a.Request.Summary = kind, Line(summary)
}

// Because notes a decision that asks, and what an approval for the session would allow:
// the scope, where all that is exact is the same too.
func (a *Ask) Because(decision *coppicev1.Decision, scope string, exact ...string) {
	if a.Decision == nil || decision.GetCeiling() && !a.Decision.GetCeiling() {
		a.Decision = &coppicev1.Decision{Verdict: decision.GetVerdict(), Rule: decision.GetRule(), Reason: Mask(decision.GetReason()), Ceiling: decision.GetCeiling()}
	}
	// What was approved for one rule does not answer another.
	digest := digestOf(append([]string{fmt.Sprint(decision.GetCeiling()), decision.GetRule(), scope}, exact...)...)
	if !slices.ContainsFunc(a.Scopes, func(known []byte) bool { return slices.Equal(known, digest) }) {
		a.Scopes, a.Request.Scopes = append(a.Scopes, digest), append(a.Request.Scopes, Line(scope))
	}
}

// Show adds a part of the request, unless it is empty.
func (a *Ask) Show(name, text string) {
	if text == "" {
		return
	}
	shown, omitted := excerpt(text, min(maxDetail, maxDetails-a.shown))
	a.shown += len(shown)
	a.Request.Details = append(a.Request.Details, &coppicev1.HeldDetail{Name: Line(name), Text: shown, OmittedBytes: uint64(omitted)})
}

// Identify gives all that a retry must have in common with the request.
func (a *Ask) Identify(parts ...string) { a.Digest = digestOf(parts...) }

func digestOf(parts ...string) []byte {
	hash := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	return hash.Sum(nil)
}

// Mask takes out placeholders, API keys, and values that their names or places mark as credentials.
func Mask(text string) string {
	text = urlPassword.ReplaceAllString(placeholders.ReplaceAllString(text, "[secret]"), "${1}[secret]@")
	return apikey.Mask(credential.ReplaceAllString(text, "${1}[secret]"))
}

// Line is a text masked, and cut to the length of a line.
func Line(text string) string {
	shown, omitted := excerpt(text, maxLine)
	if omitted > 0 {
		shown += "..."
	}
	return strings.ReplaceAll(shown, "\n", `\n`)
}

func excerpt(text string, limit int) (shown string, omitted int) {
	scanned := min(len(text), limit+overscan)
	masked := strings.ToValidUTF8(Mask(text[:scanned]), "\ufffd")
	shown = strings.ToValidUTF8(masked[:min(len(masked), limit)], "")
	return strings.Clone(shown), len(masked) - len(shown) + len(text) - scanned
}
