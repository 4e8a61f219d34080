//go:build long

package fleet

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestFiftyCreatesOnAColdNodeFetchTheTemplateOnce(t *testing.T) {
	newTestFleet(t).run(t, "cold", fiftyCreates)
}

func fiftyCreates(t *testing.T, w *testFleet, u user) {
	require.NoDirExists(t, w.nodes["c"].Volume("templates", describe(u, "a").GetTemplateDigests()[0]))
	w.proxy.Drain()
	w.on(u, "c", func() {
		var creates errgroup.Group
		for range 50 {
			creates.Go(func() error {
				_, err := u.Sessions.CreateSession(u.ctx, &v1.CreateSessionRequest{})
				return err
			})
		}
		require.NoError(t, creates.Wait())
	})
	var stored, fetched int64
	for _, size := range objects(t, w.storage, "packs/operator/") {
		stored += size
	}
	for _, r := range w.proxy.Drain() {
		if r.From == w.nodes["c"].ip && r.Method == http.MethodGet {
			fetched += r.Bytes
		}
	}
	assert.InEpsilon(t, stored, fetched, 0.25)
	eventually(t, func(c *assert.CollectT) { assert.EqualValues(c, 50, describe(u, "c").GetSandboxes()) })
	assert.EqualValues(t, 1, describe(u, "c").GetTemplateFetches())
}
