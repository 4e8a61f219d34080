//go:build long

package teams

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheLimitOfWaitingRequests(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	url, received := tm.sink()
	session := tm.developer.coppice("create", "--policy", "@ask-before-write", "--allow", toolsHost)
	answers := tm.developer.shell(session, "curl -sS -N -Z --parallel-immediate --parallel-max 65 -d same"+strings.Repeat(" "+url, 65)+" >answers; cat answers")
	tm.developer.shell(session, "until grep -qs approval-limit answers; do sleep 0.05; done")()
	tm.admin.coppice("policy", "ceiling", "set", "@read-only")
	assert.Equal(t, 1, strings.Count(answers(), "64 of this session's requests already wait"))
	assert.Empty(t, received.all())
}
