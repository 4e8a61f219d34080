package agents

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestAnE2BBuildLeavesNoSessionAndKeepsItsVariablesToItself(t *testing.T) {
	r := newRig(t)
	image, err := busyboxImage()
	require.NoError(t, err)
	r.coppice("template", "build", "with-image-env", "--image", saved(t, image), "--cold")
	requirePassed(t, r.python("testdata/build_envs.py"))

	viewer := client.WithAPIKey(r.ctx, r.coppice("key", "create", "reads-templates", "--role", "viewer"))
	_, err = r.Templates.GetTemplate(viewer, &coppicev1.GetTemplateRequest{Template: "build-envs", IncludeBuildEnv: true})
	assert.Equal(t, codes.PermissionDenied, status.Code(err), err)
}
