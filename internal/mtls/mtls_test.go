package mtls

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestACertificateNamesItsIdentity(t *testing.T) {
	for _, identity := range []Identity{{Role: Scheduler}, {Role: Gateway, Node: "a-1", Enrolment: "E"}} {
		assert.Equal(t, identity, identityIn(identity.Template()))
	}
	assert.NotEqual(t, Identity{Role: Scheduler}.ServerName(), Identity{Role: Node, Node: "scheduler"}.ServerName())
}
