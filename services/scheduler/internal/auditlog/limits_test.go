package auditlog

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheLimitOfReportedProblems(t *testing.T) {
	r := newRig(t)
	const segments = 102
	r.fill(segments)
	for damaged := uint64(1); damaged < segments; damaged++ {
		r.bucket.segments[damaged] = []byte("nonsense")
		if damaged >= 98 {
			assert.Len(t, r.verify("").GetProblems(), min(int(damaged)+1, 100), "one more says which records cannot be read")
		}
	}
}
