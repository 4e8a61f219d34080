package auditqueue

import (
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/apikey"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Guests and callers choose much of a record, and these keep it to a few KiB.
const (
	maxText       = 512
	maxName       = 128
	maxWord       = 32
	maxQueryNames = 16
	maxSecrets    = 64
)

// Bound cuts a record's texts to size, makes them valid UTF-8, and hides API keys in them.
func Bound(r *coppicev1.AuditRecord) {
	clip(maxText, &r.Host, &r.Path, &r.Target, &r.Error, &r.Reason, &r.Project)
	clip(maxName, &r.SessionId, &r.ApiMethod, &r.ApprovalId, &r.Tool, &r.RequestId)
	clip(maxWord, &r.Method)
	r.QueryNames, r.Secrets = clipAll(r.GetQueryNames(), maxQueryNames, maxWord), clipAll(r.GetSecrets(), maxSecrets, maxName)
	if d := r.GetDecision(); d != nil {
		// Whoever made the decision may still be using it.
		r.Decision = proto.CloneOf(d)
		clip(maxText, &r.Decision.Rule, &r.Decision.Reason)
	}
}

func clip(bytes int, texts ...*string) {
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

func clipAll(texts []string, most, bytes int) (clipped []string) {
	for _, text := range texts[:min(len(texts), most)] {
		clip(bytes, &text)
		clipped = append(clipped, text)
	}
	return clipped
}
