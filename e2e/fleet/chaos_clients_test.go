package fleet

import (
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/history"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/rpc"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// There are about as many sessions as clients, so that calls often collide.
const minSubjects, maxSubjects, maxPoints = 6, 9, 3

// subject is a session that the clients share.
type subject struct {
	id string
	// swapping is held by the one swap that may be under way.
	swapping sync.Mutex
	// points are guarded by the campaign's lock.
	points []point
}

type point struct {
	id     string
	stored bool
}

func (p point) isStored() bool { return p.stored }

var calls = []weighted[func(*campaign, *subject, *rand.Rand)]{
	{30, (*campaign).swap}, {15, (*campaign).get}, {6, (*campaign).pause}, {5, (*campaign).resume},
	{7, (*campaign).suspend}, {7, (*campaign).restore}, {10, (*campaign).snapshot}, {7, (*campaign).rollback},
	{5, (*campaign).fork}, {3, (*campaign).delete},
}

// work is one client.
func (c *campaign) work(random *rand.Rand, end time.Time) {
	for time.Now().Before(end) && !c.t.Failed() {
		if all := c.all(); len(all) == 0 || (len(all) < minSubjects && random.IntN(clients) == 0) {
			c.create()
		} else {
			draw(random, calls)(c, oneOf(random, all), random)
		}
		time.Sleep(time.Duration(random.IntN(200)) * time.Millisecond)
	}
}

func (c *campaign) all() []*subject {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.subjects)
}

var refusedState = regexp.MustCompile(`cannot [a-z ]+ session \w+, which is (\w+)`)

// attempt makes a call, which the client repeats until it has an answer, and describes it.
func (c *campaign) attempt(e history.Entry, call func(context.Context, *history.Entry) error) (history.Entry, error) {
	ctx, cancel := context.WithTimeout(c.ctx, stack.Scaled(answerTime))
	defer cancel()
	e.Begin, e.Outcome = time.Now(), history.Done
	err := call(ctx, &e)
	if e.End = time.Now(); err == nil {
		return e, nil
	}
	e.Outcome, e.Error = history.Undone, err.Error()
	switch code := status.Code(err); {
	case ctx.Err() != nil || code == codes.Unavailable || (code == codes.DataLoss && client.FilesLost(err) == nil):
		e.Outcome = history.Unsure
		c.t.Errorf("session %s: %v", e.Session, e)
	case code == codes.NotFound && e.Kind != history.Swap:
		e.Outcome = history.Missing
	case e.Kind == history.Swap, e.Kind == history.Suspend && strings.Contains(e.Error, "the snapshot is stored"):
		e.Outcome = history.Unsure
	case refusedState.MatchString(e.Error):
		e.State = history.State(refusedState.FindStringSubmatch(e.Error)[1])
	}
	return e, err
}

// record is attempt for a call that tells nothing but how it ended.
func (c *campaign) record(e history.Entry, call func(context.Context) (any, error)) {
	e, _ = c.attempt(e, func(ctx context.Context, _ *history.Entry) error {
		_, err := call(ctx)
		return err
	})
	c.log.Add(e)
}

func stateOf(state v1.SessionState) history.State {
	return map[v1.SessionState]history.State{running: history.Running, paused: history.Paused, suspended: history.Suspended, failed: history.Failed}[state]
}

func (c *campaign) create() {
	seconds := func(n time.Duration) *durationpb.Duration { return durationpb.New(n * time.Second) }
	e, err := c.attempt(history.Entry{Kind: history.Create, Found: &history.Content{}}, func(ctx context.Context, e *history.Entry) error {
		created, err := c.Sessions.CreateSession(ctx, &v1.CreateSessionRequest{
			Egress:           &v1.Egress{Allow: []*v1.HostRule{{Host: heartbeatHost, Ports: []uint32{heartbeatPort}, Opaque: true}}},
			SnapshotSchedule: &v1.SnapshotSchedule{DiskInterval: seconds(5), FullInterval: seconds(15), UploadInterval: seconds(10), PauseBudget: new(0.2)},
			IdlePolicy:       &v1.IdlePolicy{PauseAfter: seconds(0), SuspendAfter: seconds(0)},
		})
		e.Session = created.GetSession().GetId()
		return err
	})
	if err == nil {
		c.log.Add(e)
		c.share(c.newSubject(e.Session))
	}
}

func (c *campaign) newSubject(id string) *subject {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ids = append(c.ids, id)
	return &subject{id: id}
}

func (c *campaign) share(s *subject) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.subjects = append(c.subjects, s)
}

// swapScript stores a token in memory, in an unsynced file, and in a synced file followed by random
// data. It prints that it has started, and then the previous token and whether memory had it. A swap
// that was restored with a snapshot's memory runs first, even if it had not taken the lock yet. If
// it had not even started, and a newer swap has run, it does nothing.
const swapScript = `
for other in /proc/[0-9]*; do
	while ((${other#/proc/} < $$)) && mapfile -d '' args <$other/cmdline && [ "${args[3]}" = swap ]; do sleep 0.1; done
done 2>/dev/null
exec 9>>/dev/shm/lock && flock 9 && echo >writable || exit
read -r newest 2>/dev/null </dev/shm/newest
((${newest:-0} <= $2)) && echo $2 >/dev/shm/newest || exit
echo started
old= remembered=false
if [ -e sum ]; then
	read -r old <sum/token && sha256sum --quiet --check sum/sum || { echo "torn $old"; exit; }
fi
if [ -e /dev/shm/token ]; then
	[ "$(</dev/shm/token) $(<loose)" = "$old $old" ] || { echo "torn $old $(</dev/shm/token) $(<loose)"; exit; }
	remembered=true
fi
rm -rf new.$1 && mkdir new.$1 && echo $1 >new.$1/token && head -c 200K /dev/urandom >new.$1/noise &&
	sha256sum new.$1/noise >new.$1/sum && sync new.$1/* && ln -sfn new.$1 sum && sync . || exit
echo $1 >loose && echo $1 >/dev/shm/token && rm -rf new.$old && echo "$remembered $old"
`

var refusedWrite = regexp.MustCompile(`Read-only file system|Input/output error|No space left`)

// trySwap puts a new token into a session, and says in which epoch.
func (c *campaign) trySwap(s *subject) (e history.Entry, epoch uint64, err error) {
	e, err = c.attempt(history.Entry{Session: s.id, Kind: history.Swap, Wrote: cryptorand.Text()[:8]}, func(ctx context.Context, e *history.Entry) error {
		defer c.keepAwake(ctx, s)()
		output, errorOutput := startWatcher{started: &e.Started}, strings.Builder{}
		ctx, note := c.loggingLosses(ctx, s)
		result, err := c.Run(ctx, s.id, &v1.Command{Args: []string{"bash", "-c", swapScript, "swap", e.Wrote, fmt.Sprint(e.Begin.UnixNano())}}, client.Streams{Stdout: &output, Stderr: &errorOutput})
		if note(err); err != nil {
			return err
		}
		// A volume that others fill may refuse a write. The node then ends the sandbox.
		if refusedWrite.MatchString(errorOutput.String()) {
			c.count("commands that failed on a full disk")
			return errors.New(errorOutput.String())
		}
		memory, token, _ := strings.Cut(strings.TrimSpace(strings.TrimPrefix(output.String(), "started")), " ")
		if !assert.Contains(c.t, []string{"true", "false"}, memory, "session %s: %v\n%s%s", s.id, result.Exit, &output, &errorOutput) {
			return errors.New("the swap failed")
		}
		if e.Found, epoch = (&history.Content{Token: token, Remembered: memory == "true"}), result.Cursor.GetEpoch(); !e.Found.Remembered {
			_, err := c.Start(ctx, s.id, bash(heartbeatScript))
			note(err) // After a failure, the session goes unheard until its next boot.
		}
		return nil
	})
	return e, epoch, err
}

// startWatcher is a swap's output, the first of which says that it has started.
type startWatcher struct {
	strings.Builder
	started *time.Time
}

func (w *startWatcher) Write(p []byte) (int, error) {
	*w.started = cmp.Or(*w.started, time.Now())
	return w.Builder.Write(p)
}

// loggingLosses returns a context that logs when a call is told that files were lost.
// The call's error must be passed to note.
func (c *campaign) loggingLosses(ctx context.Context, s *subject) (_ context.Context, note func(error)) {
	began := time.Now()
	hear := func(loss *v1.Loss) {
		if loss.GetFilesLost() {
			c.log.Add(history.Entry{Session: s.id, Kind: history.Told, Begin: began, End: time.Now(), Outcome: history.Done})
		}
	}
	return client.OnLoss(ctx, hear), func(err error) { hear(client.FilesLost(err)) }
}

// keepAwake undoes the pauses and suspends of other clients, for which a command would wait.
func (c *campaign) keepAwake(ctx context.Context, s *subject) (stop func()) {
	needed, cancel := context.WithCancel(ctx)
	var waking sync.WaitGroup
	waking.Go(func() {
		for rpc.Sleep(needed, 2*time.Second) == nil {
			ctx, note := c.loggingLosses(ctx, s)
			_, err := c.Files.StatFile(ctx, &v1.StatFileRequest{Session: s.id, Location: &v1.Location{Path: "/"}})
			note(err)
		}
	})
	return func() {
		cancel()
		waking.Wait()
	}
}

func (c *campaign) exchange(s *subject) error {
	e, _, err := c.trySwap(s)
	c.log.Add(e)
	return err
}

func (c *campaign) swap(s *subject, _ *rand.Rand) {
	if s.swapping.TryLock() {
		defer s.swapping.Unlock()
		_ = c.exchange(s)
	}
}

func (c *campaign) get(s *subject, _ *rand.Rand) {
	e, _ := c.attempt(history.Entry{Session: s.id, Kind: history.Get}, func(ctx context.Context, e *history.Entry) error {
		found, err := c.Sessions.GetSession(ctx, &v1.GetSessionRequest{Session: s.id})
		e.State = stateOf(found.GetSession().GetState())
		return err
	})
	c.log.Add(e)
}

func (c *campaign) pause(s *subject, _ *rand.Rand) {
	c.record(history.Entry{Session: s.id, Kind: history.Pause}, func(ctx context.Context) (any, error) {
		return c.Sessions.PauseSession(ctx, &v1.PauseSessionRequest{Session: s.id})
	})
}

func (c *campaign) resume(s *subject, _ *rand.Rand) {
	c.record(history.Entry{Session: s.id, Kind: history.Resume}, func(ctx context.Context) (any, error) {
		return c.Sessions.ResumeSession(ctx, &v1.ResumeSessionRequest{Session: s.id})
	})
}

func (c *campaign) suspend(s *subject, _ *rand.Rand) {
	c.record(history.Entry{Session: s.id, Kind: history.Suspend}, func(ctx context.Context) (any, error) {
		return c.Sessions.SuspendSession(ctx, &v1.SuspendSessionRequest{Session: s.id})
	})
}

func (c *campaign) restore(s *subject, _ *rand.Rand) {
	c.record(history.Entry{Session: s.id, Kind: history.Restore}, func(ctx context.Context) (any, error) {
		return c.Sessions.RestoreSession(ctx, &v1.RestoreSessionRequest{Session: s.id})
	})
}

func (c *campaign) delete(s *subject, _ *rand.Rand) {
	c.mu.Lock()
	c.subjects = slices.DeleteFunc(c.subjects, func(other *subject) bool { return other == s })
	c.mu.Unlock()
	c.record(history.Entry{Session: s.id, Kind: history.Delete}, func(ctx context.Context) (any, error) {
		_, err := c.Sessions.DeleteSession(ctx, &v1.DeleteSessionRequest{Session: s.id})
		assert.Contains(c.t, []codes.Code{codes.OK, codes.NotFound}, status.Code(err), "delete works from every state: %v", err)
		return nil, err
	})
}

func (c *campaign) pointsOf(s *subject) []point {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(s.points)
}

func (c *campaign) snapshot(s *subject, random *rand.Rand) {
	if points := c.pointsOf(s); len(points) >= maxPoints {
		c.deleteSnapshot(s, oneOf(random, points))
	}
	e := history.Entry{Session: s.id, Kind: history.Snapshot, Full: random.IntN(2) == 0, Stored: random.IntN(2) == 0}
	e, err := c.attempt(e, func(ctx context.Context, e *history.Entry) error {
		kind := map[bool]v1.SnapshotKind{true: v1.SnapshotKind_SNAPSHOT_KIND_FULL}[e.Full]
		taken, err := c.Snapshots.CreateSnapshot(ctx, &v1.CreateSnapshotRequest{Session: s.id, Kind: kind, WaitStored: e.Stored})
		e.Snapshot = taken.GetSnapshot().GetId()
		return err
	})
	if c.log.Add(e); err == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		s.points = append(s.points, point{e.Snapshot, e.Stored})
	}
}

func (c *campaign) deleteSnapshot(s *subject, p point) {
	c.mu.Lock()
	s.points = slices.DeleteFunc(slices.Clone(s.points), func(other point) bool { return other == p })
	c.mu.Unlock()
	c.record(history.Entry{Session: s.id, Kind: history.DeleteSnapshot, Snapshot: p.id}, func(ctx context.Context) (any, error) {
		return c.Snapshots.DeleteSnapshot(ctx, &v1.DeleteSnapshotRequest{Session: s.id, Snapshot: p.id})
	})
}

func (c *campaign) rollback(s *subject, random *rand.Rand) {
	if points := c.pointsOf(s); len(points) > 0 {
		id := oneOf(random, points).id
		c.record(history.Entry{Session: s.id, Kind: history.Rollback, Snapshot: id}, func(ctx context.Context) (any, error) {
			return c.Sessions.RollbackSession(ctx, &v1.RollbackSessionRequest{Session: s.id, Point: &v1.RollbackSessionRequest_Snapshot{Snapshot: id}})
		})
	}
}

func (c *campaign) fork(s *subject, random *rand.Rand) {
	now := point{}
	child, err := c.forkAt(s, oneOf(random, append(c.pointsOf(s), now)).id)
	if err == nil && len(c.all()) < maxSubjects {
		c.share(child)
	} else if err == nil {
		c.delete(child, nil)
	}
}

// forkAt forks from a snapshot or from now, and looks at what the child began with.
func (c *campaign) forkAt(s *subject, snapshot string) (*subject, error) {
	var made *v1.Session
	fork, err := c.attempt(history.Entry{Session: s.id, Kind: history.Fork, Snapshot: snapshot}, func(ctx context.Context, _ *history.Entry) error {
		request := &v1.ForkSessionRequest{Session: s.id}
		if snapshot != "" {
			request.Point = &v1.ForkSessionRequest_Snapshot{Snapshot: snapshot}
		}
		forked, err := c.Sessions.ForkSession(ctx, request)
		if err == nil && assert.Len(c.t, forked.GetSessions(), 1) {
			made = forked.GetSessions()[0]
		}
		return err
	})
	defer func() { c.log.Add(fork) }()
	if made == nil {
		return nil, fmt.Errorf("the fork made no session: %w", err)
	}
	child := c.newSubject(made.GetId())
	first, epoch, err := c.trySwap(child)
	if err != nil || epoch != made.GetEpoch() {
		c.delete(child, nil)
		return nil, errors.Join(errors.New("a fault struck the child before it was looked at"), err)
	}
	fork.Found = first.Found
	c.log.Add(history.Entry{Session: child.id, Kind: history.Create, Begin: fork.Begin, End: fork.End, Outcome: history.Done, Found: first.Found})
	c.log.Add(first)
	return child, nil
}
