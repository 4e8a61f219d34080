package held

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
		"TOKEN=$(rm -r /) token=/etc/passwd":              "TOKEN=$(rm -r /) token=/etc/passwd",
	} {
		assert.Equal(t, want, Mask(text))
	}
}

func TestWhatIsLeftOffIsCounted(t *testing.T) {
	ask, long := New("claim"), strings.Repeat("é", maxDetail)
	for range 3 {
		ask.Show("body", long)
	}
	for i, shown := range []int{maxDetail, maxDetail, 0} {
		detail := ask.GetRequest().GetDetails()[i]
		assert.Len(t, detail.GetText(), shown)
		assert.EqualValues(t, len(long)-shown, detail.GetOmittedBytes())
	}
}
