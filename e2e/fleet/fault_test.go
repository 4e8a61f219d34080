//go:build long

package fleet

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/testbed/minio"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

var exhaustive = flag.Bool("exhaustive", false, "try every fault at every step, and not one at each")

func TestAFaultAtEachStep(t *testing.T) {
	w := newTestFleet(t)
	w.run(t, "AnyServiceCanBeKilled", killAtEachStep)
	w.run(t, "AnyTransferCanBeCorrupted", corruptEachTransfer)
}

// step is an instant of an operation: when a request to storage arrives, or else when a
// file first appears on a node's volume.
type step struct {
	operation, name string
	method, pattern string
}

var steps = []step{
	{"suspend", "capture", "", "staging/*"},
	{"suspend", "key", http.MethodGet, `^keys/org-`},
	{"suspend", "lease", http.MethodPut, `^leases/`},
	{"suspend", "pack", http.MethodPut, `\.pack$`},
	{"suspend", "index", http.MethodPut, `\.index$`},
	{"suspend", "manifest", http.MethodPut, `\.manifest$`},
	{"suspend", "record", http.MethodPut, `^sessions/`},
	{"restore", "claim", http.MethodPut, `^claims/`},
	{"restore", "manifest", http.MethodGet, `sessions/.*\.manifest$`},
	{"restore", "pack", http.MethodGet, `^packs/org-.*\.pack$`},
	{"restore", "launch", "", "sandboxes/*"},
	{"fork", "capture", "", "staging/*"},
	{"fork", "upload", http.MethodPut, `\.pack$`},
	{"fork", "manifest", http.MethodPut, `\.manifest$`},
	{"fork", "index", http.MethodGet, `^packs/org-.*\.index$`},
	{"fork", "download", http.MethodGet, `^packs/org-.*\.pack$`},
	{"fork", "launch", "", "sandboxes/*"},
}

// pick returns every choice, or unless the run is exhaustive the next in turn.
func pick[T any](choices []T, turn int) []T {
	if *exhaustive {
		return choices
	}
	return choices[turn%len(choices):][:1]
}

func killAtEachStep(t *testing.T, w *testFleet, u user) {
	s := u.create("--memory", large)
	for i, at := range steps {
		for _, victim := range pick([]string{"node", "redis", "storage", "snapshotter", "credentials", "gateway", "scheduler"}, i) {
			w.try(t, s, at, victim, 1, func(u user) minio.Fault {
				w.kill(u, victim)
				return minio.None
			})
		}
	}
}

// kill kills a part on every host that has it.
func (w *testFleet) kill(u user, part string) {
	if part == "redis" {
		w.redis.Kill()
		w.redis.Start()
		return
	}
	for _, host := range w.hosts() {
		if host.Runs(part) {
			assert.NoError(u.t, host.Signal(u.ctx, part, syscall.SIGKILL))
		}
	}
}

func corruptEachTransfer(t *testing.T, w *testFleet, u user) {
	s := u.create("--memory", large)
	for i, at := range steps {
		for _, fault := range pick([]minio.Fault{minio.Fail, minio.Truncate, minio.LoseAnswer, minio.Corrupt}, i) {
			if at.method != "" {
				// That outlasts the SDK's own retries.
				w.try(t, s, at, string(fault), 4, func(user) minio.Fault { return fault })
			}
		}
	}
}

// try injects a fault at a step that many times. The operation may fail, but it must then succeed
// when it is repeated, and leave every session and snapshot intact.
func (w *testFleet) try(t *testing.T, s session, at step, name string, times int32, inject func(user) minio.Fault) {
	t.Run(fmt.Sprint(at.operation, "-", at.name, "-", name), func(t *testing.T) {
		s.user = w.user(t)
		s.sh("head -c 100K /dev/urandom >news")
		news := s.sh("sha256sum news")
		if at.operation == "restore" {
			require.NoError(t, s.suspend())
			require.NoError(t, os.RemoveAll(w.nodes[s.get().GetNode()].Volume("snapshots", s.id)))
		}
		var struck atomic.Int32
		stop := w.injectAtStep(s, at, func() minio.Fault {
			if struck.Add(1) > times {
				return minio.None
			}
			return inject(s.user)
		})
		subject, err := s.perform(at.operation)
		stop()
		require.Positive(t, struck.Load(), "the step never came")
		if err != nil {
			t.Log(err)
			eventually(t, func(c *assert.CollectT) {
				subject, err = s.perform(at.operation)
				assert.NoError(c, err)
			})
		}

		if at.operation == "suspend" {
			assert.Equal(t, suspended, s.get().GetState())
			// Remove the local copy, so that the copy in storage is the one checked.
			require.NoError(t, os.RemoveAll(w.nodes[s.get().GetNode()].Volume("snapshots", s.id)))
		}
		subject.requireIntact()
		assert.Equal(t, news, subject.sh("sha256sum news"))
		assert.Len(t, w.live(subject.id), 1)
		if subject.id != s.id {
			assert.NotEqual(t, s.get().GetNode(), subject.get().GetNode())
			s.requireIntact()
			s.remove(subject.id)
		}
		all, err := client.Collect(s.ListSessions(s.ctx, nil))
		require.NoError(t, err)
		require.Len(t, all, 1)
		w.requireManifestsMatchRecords(s)
	})
}

// perform returns the session that the operation results in.
func (s session) perform(operation string) (session, error) {
	switch operation {
	case "suspend":
		return s, s.suspend()
	case "restore":
		return s, s.restore()
	}
	forked, err := s.Sessions.ForkSession(s.ctx, &v1.ForkSessionRequest{Session: s.id})
	if err == nil {
		s.id = forked.GetSessions()[0].GetId()
	}
	return s, err
}

// injectAtStep calls inject whenever the step is reached, and watches for a second live sandbox.
func (w *testFleet) injectAtStep(s session, at step, inject func() minio.Fault) (stop func()) {
	var stopped atomic.Bool
	var watchers sync.WaitGroup
	watch := func(every time.Duration, done func() bool) {
		watchers.Go(func() {
			for !stopped.Load() && !done() {
				time.Sleep(every)
			}
		})
	}
	// Hosts are looked at one after another, so a second counts if it is seen twice.
	watch(200*time.Millisecond, func() bool {
		first := len(w.live(s.id))
		return !assert.False(s.t, first > 1 && len(w.live(s.id)) > 1, "two sandboxes are live")
	})

	if at.method != "" {
		key := regexp.MustCompile(at.pattern)
		w.proxy.Hook(func(r minio.Request) minio.Fault {
			if r.Method == at.method && key.MatchString(r.Key) {
				return inject()
			}
			return minio.None
		})
	} else {
		before := w.glob(at.pattern)
		watch(time.Millisecond, func() bool {
			appeared := slices.ContainsFunc(w.glob(at.pattern), func(path string) bool { return !slices.Contains(before, path) })
			if appeared {
				inject()
			}
			return appeared
		})
	}
	return func() {
		w.proxy.Hook(nil)
		stopped.Store(true)
		watchers.Wait()
	}
}

func (w *testFleet) glob(pattern string) (paths []string) {
	for _, n := range w.nodes {
		found, _ := filepath.Glob(n.Volume(pattern))
		paths = append(paths, found...)
	}
	return paths
}

// requireManifestsMatchRecords waits until storage has each snapshot that is said to be
// stored, and none that the session does not know of.
func (w *testFleet) requireManifestsMatchRecords(s session) {
	eventually(s.t, func(c *assert.CollectT) {
		history, err := client.Collect(s.ListSnapshots(s.ctx, &v1.ListSnapshotsRequest{Session: s.id}))
		require.NoError(c, err)
		prefix := "images/org-default/sessions/" + s.id + "/"
		manifests := objects(c, w.storage, prefix)
		for _, snapshot := range history {
			key := prefix + snapshot.GetId() + ".manifest"
			if snapshot.GetDurability() == v1.Durability_DURABILITY_STORED {
				assert.Contains(c, manifests, key)
			}
			delete(manifests, key)
		}
		assert.Empty(c, manifests)
	})
}
