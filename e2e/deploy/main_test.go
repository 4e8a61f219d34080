//go:build deploy

// Package deploy runs what deploy/ describes, with the real tools: `make test-deploy`.
// The tests run in a network namespace of their own, which has no route out.
package deploy

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// hub is the tests' own address, as containers and other namespaces reach it.
const hub = "198.51.100.1"

func TestMain(m *testing.M) {
	stack.RunIsolated(hub, func() error { return nil }, func() error {
		if m.Run() != 0 {
			return errors.New("a test failed")
		}
		return nil
	})
}

// newUser calls a deployment by the text of its client.env, for tour.OnDeployment.
func newUser(t *testing.T, clientEnv string) *stack.Stack {
	user, err := stack.Attach(t.TempDir(), []byte(clientEnv))
	require.NoError(t, err)
	t.Cleanup(func() { _ = user.Client.Close() })
	return user
}

func must(t *testing.T, s *stack.Stack, args ...string) string {
	t.Helper()
	output, err := s.Coppice(t.Context(), args...)
	require.NoError(t, err)
	return output
}
