package policy

import (
	"testing"

	"github.com/stretchr/testify/assert"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestHeaderRulesAreChecked(t *testing.T) {
	check := func(host, name, text, secret string) error {
		return CheckHeaders(&coppicev1.Egress{Secrets: []string{"TOKEN"}, Headers: []*coppicev1.HeaderRule{{Host: host, Name: name, Value: []*coppicev1.HeaderPart{
			{Part: &coppicev1.HeaderPart_Text{Text: text}}, {Part: &coppicev1.HeaderPart_Secret{Secret: secret}},
		}}}})
	}
	assert.NoError(t, check("*.example.com", "Authorization", "Bearer ", "TOKEN"))
	assert.ErrorContains(t, check("*.com", "X", "", "TOKEN"), "must be a name")
	assert.ErrorContains(t, check("example.com", "HOST", "", "TOKEN"), "reserved for the gateway")
	assert.ErrorContains(t, check("example.com", "X", "a\r\nY: b", "TOKEN"), "line break")
	assert.ErrorContains(t, check("example.com", "X", "", "OTHER"), "not among the session's")
}
