package audit

import (
	"testing"

	"github.com/stretchr/testify/assert"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheHostFilterTakesAWildcard(t *testing.T) {
	for filter, want := range map[string]bool{"API.a.test": true, "*.test": true, "*.A.test": true, "a.test": false, "*.api.a.test": false, "*.est": false} {
		assert.Equal(t, want, passes(&coppicev1.AuditRecord{Host: "api.a.test"}, &coppicev1.ListAuditRecordsRequest{Host: filter}), filter)
	}
}
