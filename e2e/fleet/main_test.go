// Package fleet tests Coppice across hosts, and with the Redis and storage that a fleet
// has. The tests run in a network namespace of their own, which has no route out. The
// control hosts, Redis, Vault and MinIO are in it, and each node in another.
package fleet

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed/minio"
)

const (
	// hub is the tests' own address, as the nodes reach it.
	hub = "198.51.100.1"

	settleTime = 90 * time.Second
)

var (
	poolSize = flag.Int("pool", 0, "warm sandboxes on each node; only the campaign allows any")

	store *minio.Server
)

func TestMain(m *testing.M) {
	stack.RunIsolated(hub, func() error { return nil }, func() error { return runTests(m) })
}

func runTests(m *testing.M) (err error) {
	if store, err = minio.Start(); err != nil {
		return err
	}
	if code := m.Run(); code != 0 {
		return fmt.Errorf("exit code %d, and MinIO closed with %v", code, store.Close()) //nolint:errorlint // it may be nil
	}
	return store.Close()
}

func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, stack.Scaled(settleTime), stack.Scaled(100*time.Millisecond))
}

// newStack makes a stack that is not up yet, and is removed when the test ends.
func newStack(t *testing.T, options stack.Options) *stack.Stack {
	s, err := stack.New(options)
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(s.Logs(12))
		}
		assert.NoError(t, s.Close())
	})
	return s
}

func newBucket(t *testing.T) map[string]any {
	settings, err := store.NewBucket()
	require.NoError(t, err)
	return map[string]any{"name": "s3", "settings": settings}
}

func objects(t require.TestingT, storage map[string]any, prefix string) map[string]int64 {
	sizes, err := store.Objects(storage["settings"].(map[string]any)["bucket"].(string), prefix)
	require.NoError(t, err)
	return sizes
}
