package core

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// addARMNode adds one to a fleet whose nodes, like those of release 64ae76a, name no architecture.
func (r *rig) addARMNode() *fakeNode {
	node := newFakeNode(r.t, "arm", r.bucket)
	node.architecture, r.nodes = "arm64", append(r.nodes, node)
	assert.Equal(r.t, "darm64", r.reportFrom(node).GetDefaultPool().GetTemplateDigest())
	return node
}

func TestSessionsRunOnlyOnTheirTemplatesArchitecture(t *testing.T) {
	r := newFleetRig(t)
	_, err := r.Sessions.Create(t.Context(), org, "", &coppicev1.CreateSessionRequest{Template: "base:arm64"})
	assert.ErrorContains(t, err, `no node has reported the template "base:arm64"`)
	arm := r.addARMNode()
	assert.Equal(t, "d", r.reportFrom(r.node).GetDefaultPool().GetTemplateDigest())

	nodeOf := func(template string) string {
		return r.read(r.create(&coppicev1.CreateSessionRequest{Template: template})).GetNode()
	}
	for range 4 {
		assert.NotEqual(t, arm.id, nodeOf(""))
		assert.NotEqual(t, arm.id, nodeOf("base:amd64"))
		assert.Equal(t, arm.id, nodeOf("base:arm64"))
		assert.Equal(t, arm.id, nodeOf("sha256:darm64"))
	}

	r.store.DefaultArchitecture = "arm64"
	source := r.newTemplateSource()
	assert.Equal(t, arm.id, r.read(source.session).GetNode())
	source.build(&coppicev1.TemplateSpec{Name: "app", Cold: true})
	described, err := r.Templates.Get(t.Context(), org, "app", false)
	require.NoError(t, err)
	assert.Equal(t, "arm64", described.GetArchitecture())
	assert.Equal(t, arm.id, nodeOf("app"))
	_, err = source.tryBuild(&coppicev1.TemplateSpec{Name: "other", Architecture: "amd64"})
	assert.Equal(t, codes.InvalidArgument, status.Code(err))

	// Not even its disk alone may go to the nodes that are left.
	_, err = r.Sessions.Suspend(t.Context(), org, &coppicev1.SuspendSessionRequest{Session: source.session})
	require.NoError(t, err)
	r.silence(arm)
	r.report()
	_, err = r.Sessions.Restore(t.Context(), org, &coppicev1.RestoreSessionRequest{Session: source.session, DiskOnly: true})
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.ErrorContains(t, err, "another architecture than arm64")
}
