package approval

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/coppice/coppice/internal/placeholder"
)

func TestMaskHidesCredentialsButNoCode(t *testing.T) {
	for text, want := range map[string]string{
		"a " + placeholder.For("lineage", "TOKEN") + " b": "a [secret] b",
		`{"api_key": "sk-1", "user": "u"}`:                `{"api_key": "[secret]", "user": "u"}`,
		"user=u&password=p%40ss&next=1":                   "user=u&password=[secret]&next=1",
		"curl -H 'Authorization: Bearer a.b.c' host":      "curl -H 'Authorization: Bearer [secret]' host",
		"git clone https://ci:hunter2@host:8443/a@b":      "git clone https://ci:[secret]@host:8443/a@b",
		"login --db-password 'hunter2' --token --help":    "login --db-password '[secret]' --token --help",
		"AWS_SECRET_ACCESS_KEY=wJalr/K7 aws s3 ls":        "AWS_SECRET_ACCESS_KEY=[secret] aws s3 ls",
		"echo cpk_0123456789abcdef e2b_0123456789abcdef":  "echo cpk_… e2b_…",
		"TOKEN=$(rm -r /) token=/etc/passwd":              "TOKEN=$(rm -r /) token=/etc/passwd",
	} {
		assert.Equal(t, want, Mask(text))
	}
}

func TestOmittedBytesAreCounted(t *testing.T) {
	ask, long := NewRequest("claim"), strings.Repeat("é", maxDetail)
	for range 3 {
		ask.AddDetail("body", long)
	}
	for i, shown := range []int{maxDetail, maxDetail, 0} {
		detail := ask.GetRequest().GetDetails()[i]
		assert.Len(t, detail.GetText(), shown)
		assert.EqualValues(t, len(long)-shown, detail.GetOmittedBytes())
	}
}
