//go:build deploy

package deploy

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/docker"
	"github.com/coppice/coppice/internal/testbed"
)

// dockerEngine has Compose. Its firewall rules are those of the tests' network namespace.
type dockerEngine struct {
	*docker.Engine
	t *testing.T
}

func startDockerEngine(t *testing.T) *dockerEngine {
	require.FileExists(t, docker.Tool("debian.tar"), "`make test-deploy` provides the engine")
	engine, err := docker.Start(t.Context(), testbed.Dir(t), true)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, engine.Close()) })
	e := &dockerEngine{engine, t}
	e.must(`mkdir -p .docker/cli-plugins; ln -s "$TOOLS/docker-compose" .docker/cli-plugins`)
	return e
}

func (e *dockerEngine) write(name, text string) { require.NoError(e.t, e.Write(name, text)) }

func (e *dockerEngine) must(script string) string {
	e.t.Helper()
	output, err := e.Run(script)
	require.NoError(e.t, err)
	return output
}
