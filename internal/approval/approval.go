// Package approval builds a request for a person's approval: the redacted text that the approver
// sees, and the digests that identify an identical request.
package approval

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

// The rule names of the decisions that answer an approval request.
const (
	ApprovedRule = "approved"
	DeniedRule   = "approval-denied"
	ExpiredRule  = "approval-expired"
	// LimitRule denies a request because too many are already waiting.
	LimitRule = "approval-limit"
	// NotCoveredRule answers a request without a digest, which only checks for a session-wide
	// approval, when there is none.
	NotCoveredRule = "unasked"
)

// The limits on what is shown, in bytes.
const (
	maxLine    = 300
	maxDetail  = 16 << 10
	maxDetails = 32 << 10
	// overscan is how far past the limit text is masked, so that truncation cannot split a secret
	// and leave its first part visible.
	overscan = 1 << 10
)

// credentialSuffix matches the end of a name whose value is a credential.
const credentialSuffix = `(?:password|passwd|secret|token|(?:api|access|secret)[_-]?key|authorization)`

var (
	placeholders = regexp.MustCompile(placeholder.Prefix + `[0-9a-f]{32}`)
	// credential matches only characters that occur in tokens, so that masking cannot hide code
	// from the approver.
	credential  = regexp.MustCompile(`(?i)(` + credentialSuffix + `\\?["']?\s?[:=]\s?\\?["']?(?:(?:bearer|basic|token) )?|--(?:\w+-)*` + credentialSuffix + ` ["']?)[\w+%][\w.~+/=%-]*`)
	urlPassword = regexp.MustCompile(`(://[\w.~+%-]*:)[\w.~+=%-]+@`)
)

// Request is an approval request under construction.
type Request struct {
	*gatewayv1.Ask
	shown int
}

// NewRequest starts a request. claim identifies this one attempt at the action.
func NewRequest(claim string) *Request {
	return &Request{Ask: &gatewayv1.Ask{Claim: claim, Request: &coppicev1.HeldRequest{}}}
}

// SetSummary sets the request's kind and its one-line description.
func (r *Request) SetSummary(kind coppicev1.HeldKind, summary string) {
	r.Request.Kind, r.Request.Summary = kind, OneLine(summary)
}

// AddDecision records a policy decision that asks for approval. A session-wide approval then covers
// later actions that have the same scope and the same exact values.
func (r *Request) AddDecision(decision *coppicev1.Decision, scope string, exact ...string) {
	if r.Decision == nil || decision.GetCeiling() && !r.Decision.GetCeiling() {
		r.Decision = &coppicev1.Decision{Verdict: decision.GetVerdict(), Rule: decision.GetRule(), Reason: Mask(decision.GetReason()), Ceiling: decision.GetCeiling()}
	}
	// The digest includes the rule, so an approval under one rule does not satisfy another.
	digest := digestOf(append([]string{fmt.Sprint(decision.GetCeiling()), decision.GetRule(), scope}, exact...)...)
	if !slices.ContainsFunc(r.Scopes, func(known []byte) bool { return slices.Equal(known, digest) }) {
		r.Scopes, r.Request.Scopes = append(r.Scopes, digest), append(r.Request.Scopes, OneLine(scope))
	}
}

// AddDetail shows the approver one named part of the request. Empty text is skipped.
func (r *Request) AddDetail(name, text string) {
	if text == "" {
		return
	}
	shown, omitted := excerpt(text, min(maxDetail, maxDetails-r.shown))
	r.shown += len(shown)
	r.Request.Details = append(r.Request.Details, &coppicev1.HeldDetail{Name: OneLine(name), Text: shown, OmittedBytes: uint64(omitted)})
}

// SetDigest sets the values that a retry must share with this request to count as identical.
func (r *Request) SetDigest(parts ...string) { r.Digest = digestOf(parts...) }

func digestOf(parts ...string) []byte {
	hash := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	return hash.Sum(nil)
}

// Mask hides placeholders, API keys, and values whose name or position marks them as credentials.
func Mask(text string) string {
	text = urlPassword.ReplaceAllString(placeholders.ReplaceAllString(text, "[secret]"), "${1}[secret]@")
	return apikey.Mask(credential.ReplaceAllString(text, "${1}[secret]"))
}

// OneLine masks text, truncates it and escapes its line breaks.
func OneLine(text string) string {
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
