//go:build deploy

// Package deploy runs what deploy/ describes, with the real tools: `make test-deploy`.
// The tests run in a network namespace of their own, which has no route out.
package deploy

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/e2e/tour"
)

// hub is the tests' own address, as containers and other namespaces reach it.
const hub = "198.51.100.1"

// preparations run before the tests, where packages can still be fetched. A file adds its own in init.
var preparations []func() error

func TestMain(m *testing.M) {
	stack.RunIsolated(hub, func() error {
		for _, prepare := range preparations {
			if err := prepare(); err != nil {
				return err
			}
		}
		return nil
	}, func() error {
		if m.Run() != 0 {
			return errors.New("a test failed")
		}
		return nil
	})
}

// newSite serves the tour's site at the hub. A gateway needs its Name and Address in
// gateway.resolve, its CAFile in gateway.ca_files, and its Resolver in gateway.resolver.
func newSite(t *testing.T) *tour.Site {
	site, err := tour.Serve(hub, t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { _ = site.Close() })
	return site
}

// newUser calls a deployment by the text of its client.env, for tour.OnDeployment.
func newUser(t *testing.T, clientEnv string) *stack.Stack {
	user, err := stack.Attach(t.TempDir(), []byte(clientEnv))
	require.NoError(t, err)
	t.Cleanup(func() { _ = user.Client.Close() })
	return user
}
