package fleet

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/history"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

var (
	chaosSeed = flag.Uint64("chaos.seed", 1, "picks the campaign's calls and faults")
	chaosTime = flag.Duration("chaos.time", time.Minute, "how long the faults go on")
	chaosLogs = flag.String("chaos.logs", "", "a directory for the history and the services' logs")
)

const (
	clients = 8
	// After each round the fleet is healed and audited.
	roundTime = 5 * time.Minute
	// answerTime is far above what any fault lasts. A call that takes longer has hung.
	answerTime = 4 * time.Minute
)

// campaign is clients and faults at work on one fleet. docs/reliability.md has the method.
type campaign struct {
	*testFleet
	user
	log history.Log

	mu sync.Mutex
	// subjects are the sessions that clients may pick, and ids lists every session that was ever created.
	subjects []*subject
	ids      []string
	// wiped holds the ids of the sessions and snapshots that were on a disk when it was lost.
	wiped map[string]bool
	// atRisk says until when each node's disk was full, lost or out of reach.
	atRisk map[string]time.Time
	// killedOn has the node on which each session's sandbox was last killed.
	killedOn map[string]string
	// tally counts faults, and what they cost.
	tally map[string]int
	// lastEvent is the cursor of the newest event in the log.
	lastEvent string
	rewound   []time.Duration
}

func chaos(t *testing.T, w *testFleet, _ user) {
	c := &campaign{testFleet: w, user: newUser(t, w.controls[0], w.connect(t, answerTime)), wiped: map[string]bool{}, tally: map[string]int{}}
	c.ctx, c.atRisk, c.killedOn = t.Context(), map[string]time.Time{}, map[string]string{}
	t.Cleanup(c.saveLogs)
	goroutines, programs := c.goroutines(t), c.programs(t)
	go c.watchEvents()

	for round, left := uint64(0), *chaosTime; left > 0 && !t.Failed(); round, left = round+1, left-roundTime {
		end := time.Now().Add(min(left, roundTime))
		var working sync.WaitGroup
		for number := range uint64(clients) {
			working.Go(func() { c.work(rand.New(rand.NewPCG(*chaosSeed, round<<8|number)), end) })
		}
		c.injectFaults(rand.New(rand.NewPCG(*chaosSeed, round<<8|clients)), end)
		working.Wait()
		c.audit()
		c.check()
	}
	for _, s := range c.all() {
		c.delete(s, nil)
	}
	c.report()
	c.requireNoLeaks(goroutines, programs)
	c.awaitReady(c.user)
}

// checkLossHadACause lets a recovery take files back only if the session's node was lost, or
// if something had happened to that node's disk or link. A killed sandbox is not enough.
func (c *campaign) checkLossHadACause(event *v1.Event) {
	c.count(map[bool]string{true: "recoveries: lost files", false: "recoveries: kept all files"}[event.GetFilesLost()])
	if !event.GetFilesLost() || nodeLost.MatchString(event.GetMessage()) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// A refused write is noticed at the next tick, and a cut link costs a recovery its first attempts.
	since := event.GetTime().AsTime().Add(-stack.Scaled(time.Minute))
	atRisk := func(node string) bool { return c.atRisk[node].After(since) }
	node, killed := c.killedOn[event.GetSessionId()]
	if strings.HasPrefix(event.GetMessage(), "the sandbox crashed") && killed {
		assert.True(c.t, atRisk(node), "session %s lost files while its disk survived: %s", event.GetSessionId(), event.GetMessage())
	} else {
		assert.True(c.t, slices.ContainsFunc(nodeIDs, atRisk), "session %s lost files for no reason: %s", event.GetSessionId(), event.GetMessage())
	}
}

var nodeLost = regexp.MustCompile(`^node \w+ (stopped reporting|no longer has the sandbox)`)

// markAtRisk notes that a node's disk is at risk, or out of reach, until the result is called.
func (c *campaign) markAtRisk(node string) (over func()) {
	until := func(end time.Time) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.atRisk[node] = end
	}
	until(time.Now().Add(time.Hour))
	return func() { until(time.Now()) }
}

// watchEvents adds automatic state changes to the history.
func (c *campaign) watchEvents() {
	for event, err := range c.WatchEvents(c.ctx, &v1.WatchEventsRequest{Follow: true}) {
		if c.ctx.Err() != nil || !assert.NoError(c.t, err) {
			return
		}
		entry := history.Entry{
			Session: event.GetSessionId(), Begin: event.GetTime().AsTime(), End: time.Now(), Outcome: history.Done,
			State: stateOf(event.GetState()), Snapshot: event.GetSnapshotId(), Error: event.GetMessage(),
		}
		switch event.GetType() {
		case v1.EventType_EVENT_TYPE_RECOVERED:
			entry.Kind, entry.FilesLost = history.Recovered, event.GetFilesLost()
			c.checkLossHadACause(event)
		case v1.EventType_EVENT_TYPE_RESTORED:
			if event.GetFilesLost() {
				entry.Kind = history.Rewound
			}
		case v1.EventType_EVENT_TYPE_FAILED, v1.EventType_EVENT_TYPE_PAUSED, v1.EventType_EVENT_TYPE_RESUMED:
			if event.GetMessage() != "" {
				entry.Kind = history.Became
			}
		default:
		}
		if entry.Kind != "" {
			c.log.Add(entry)
		}
		c.mu.Lock()
		if c.lastEvent = event.GetCursor(); entry.FilesLost {
			c.rewound = append(c.rewound, event.GetRewound().AsDuration())
		}
		c.mu.Unlock()
	}
}

func (c *campaign) check() {
	eventually(c.t, func(t *assert.CollectT) {
		c.mu.Lock()
		after := c.lastEvent
		c.mu.Unlock()
		unseen, err := client.Collect(c.WatchEvents(c.ctx, &v1.WatchEventsRequest{After: after}))
		require.NoError(t, err)
		assert.Empty(t, unseen)
	})
	assert.NoError(c.t, history.Check(c.log.Entries()))
	assert.NoError(c.t, c.heartbeats.Check())
}

// audit runs each session and each snapshot on the repaired fleet, except those on a disk that was lost.
func (c *campaign) audit() {
	listed, err := client.Collect(c.ListSessions(c.ctx, nil))
	require.NoError(c.t, err)
	for _, s := range listed {
		assert.Contains(c.t, c.ids, s.GetId(), "no answer named this session")
	}
	var audits sync.WaitGroup
	for _, s := range c.all() {
		audits.Go(func() {
			for _, p := range s.points {
				c.auditSnapshot(s, p)
			}
			c.auditSession(s)
		})
	}
	audits.Wait()
}

func (c *campaign) auditSnapshot(s *subject, p point) {
	found, err := c.Snapshots.GetSnapshot(c.ctx, &v1.GetSnapshotRequest{Session: s.id, Snapshot: p.id})
	assert.NoError(c.t, err, "snapshot %s of %s", p.id, s.id)
	stored := p.stored || found.GetSnapshot().GetDurability() == v1.Durability_DURABILITY_STORED
	if !stored && c.wiped[p.id] {
		c.count("lost: local snapshots on a lost disk")
		c.deleteSnapshot(s, p)
		return
	}
	for _, n := range c.nodes {
		if stored { // so that it is storage's copy that is checked
			assert.NoError(c.t, os.RemoveAll(n.Volume("snapshots", s.id, p.id)))
		}
	}
	c.count("audited: snapshots")
	assert.NoError(c.t, stack.Eventually(c.ctx, settleTime, func() error {
		child, err := c.forkAt(s, p.id)
		if err == nil {
			c.delete(child, nil)
		}
		return err
	}), "snapshot %s of %s", p.id, s.id)
}

func (c *campaign) auditSession(s *subject) {
	c.count("audited: sessions")
	assert.NoError(c.t, stack.Eventually(c.ctx, settleTime, func() error {
		err := c.exchange(s)
		if err == nil {
			return c.awaitHeartbeat(s)
		}
		if c.wiped[s.id] && strings.Contains(err.Error(), "no snapshot is within reach") && !c.wasStored(s) {
			c.count("lost: sessions with nothing stored, on a lost disk")
			c.delete(s, nil)
			return nil
		}
		c.restore(s, nil)
		time.Sleep(time.Second)
		return err
	}), "session %s", s.id)
}

// awaitHeartbeat checks that the session's heartbeats arrive, so a second sandbox would have been noticed.
func (c *campaign) awaitHeartbeat(s *subject) error {
	before := c.heartbeats.Count(s.id)
	ctx, note := c.loggingLosses(c.ctx, s)
	if _, err := c.Start(ctx, s.id, bash(heartbeatScript)); err != nil {
		note(err)
		return err
	}
	return stack.Eventually(c.ctx, settleTime/3, func() error {
		if c.heartbeats.Count(s.id) == before {
			return errors.New("it has no heartbeat")
		}
		return nil
	})
}

// wasStored reports whether any answer has said that storage holds the session.
func (c *campaign) wasStored(s *subject) bool {
	found, err := c.Sessions.GetSession(c.ctx, &v1.GetSessionRequest{Session: s.id})
	return err != nil || found.GetSession().GetStoredSnapshotId() != "" || slices.ContainsFunc(s.points, point.isStored) ||
		slices.ContainsFunc(c.log.Entries(), func(e history.Entry) bool {
			return e.Session == s.id && e.Kind == history.Suspend && e.Outcome == history.Done
		})
}

func (c *campaign) count(what string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tally[what]++
}

func (c *campaign) report() {
	done := map[history.Kind]bool{}
	for _, e := range c.log.Entries() {
		if !slices.Contains([]history.Kind{history.Became, history.Recovered, history.Rewound, history.Told}, e.Kind) {
			c.count("calls")
			c.count("calls: " + string(e.Outcome))
		}
		if e.Outcome == history.Done {
			done[e.Kind] = true
		}
	}
	// A run in which every call failed would break no promise. A short run may not reach the rarer calls.
	needed := []history.Kind{history.Create, history.Swap, history.Get, history.Snapshot}
	if *chaosTime >= roundTime && !c.t.Failed() {
		needed = append(needed, history.Pause, history.Resume, history.Suspend, history.Restore, history.Rollback, history.Fork, history.DeleteSnapshot)
	}
	assert.Subset(c.t, slices.Collect(maps.Keys(done)), needed)
	c.mu.Lock()
	defer c.mu.Unlock()
	lines := []string{fmt.Sprintf("seed %d, %s, %d sessions", *chaosSeed, *chaosTime, len(c.ids))}
	for _, what := range slices.Sorted(maps.Keys(c.tally)) {
		lines = append(lines, fmt.Sprintf("%6d %s", c.tally[what], what))
	}
	if slices.Sort(c.rewound); len(c.rewound) > 0 {
		lines = append(lines, fmt.Sprintf("%6d recoveries lost files, and went back %s at the median and %s at most",
			len(c.rewound), c.rewound[len(c.rewound)/2].Round(time.Second), slices.Max(c.rewound).Round(time.Second)))
	}
	c.t.Log(strings.Join(lines, "\n"))
}

func (c *campaign) saveLogs() {
	if *chaosLogs == "" {
		return
	}
	var calls strings.Builder
	for _, e := range c.log.Entries() {
		fmt.Fprintln(&calls, e.Session, e)
	}
	files := map[string]string{"history": calls.String()}
	for name, host := range c.hosts() {
		files[name] = host.Logs(1 << 30)
	}
	require.NoError(c.t, os.MkdirAll(*chaosLogs, 0o755))
	for name, text := range files {
		assert.NoError(c.t, os.WriteFile(filepath.Join(*chaosLogs, name+".log"), []byte(text), 0o644))
	}
}

func oneOf[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }

// weighted is a choice, which is made in proportion to its weight.
type weighted[T any] struct {
	weight int
	choice T
}

func draw[T any](random *rand.Rand, choices []weighted[T]) T {
	var urn []T
	for _, one := range choices {
		urn = append(urn, slices.Repeat([]T{one.choice}, one.weight)...)
	}
	return oneOf(random, urn)
}
