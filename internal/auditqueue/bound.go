package auditqueue

import (
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/apikey"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Guests and callers control much of a record's content. These limits keep it to a few KiB.
const (
	maxText       = 512
	maxName       = 128
	maxWord       = 32
	maxQueryNames = 16
	maxSecrets    = 64
)

// MaxRecordSize is the size of the largest record that the log accepts. Bound leaves far less.
const MaxRecordSize = 15 << 10

// Bound truncates a record's strings, makes them valid UTF-8, and masks any API keys in them.
func Bound(r *coppicev1.AuditRecord) {
	truncate(maxText, &r.Host, &r.Path, &r.Target, &r.Error, &r.Reason, &r.Project)
	truncate(maxName, &r.SessionId, &r.ApiMethod, &r.ApprovalId, &r.Tool, &r.RequestId)
	truncate(maxWord, &r.Method)
	r.QueryNames, r.Secrets = truncateAll(r.GetQueryNames(), maxQueryNames, maxWord), truncateAll(r.GetSecrets(), maxSecrets, maxName)
	if d := r.GetDecision(); d != nil {
		// The caller may share the decision with others, so change a copy.
		r.Decision = proto.CloneOf(d)
		truncate(maxText, &r.Decision.Rule, &r.Decision.Reason)
	}
}

func truncate(bytes int, texts ...*string) {
	const ellipsis = "…"
	for _, text := range texts {
		if *text == "" {
			continue
		}
		if *text = apikey.Mask(strings.ToValidUTF8(*text, "?")); len(*text) > bytes {
			*text = strings.ToValidUTF8((*text)[:bytes-len(ellipsis)], "") + ellipsis
		}
	}
}

func truncateAll(texts []string, maxCount, bytes int) (truncated []string) {
	for _, text := range texts[:min(len(texts), maxCount)] {
		truncate(bytes, &text)
		truncated = append(truncated, text)
	}
	return truncated
}
