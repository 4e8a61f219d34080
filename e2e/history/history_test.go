package history

import (
	"cmp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func swap(found, wrote string) Entry {
	return Entry{Kind: Swap, Wrote: wrote, Found: &Content{found, found != ""}}
}

// sequential is a new session's entries, each of which ends before the next begins.
func sequential(entries ...Entry) []Entry {
	entries = append([]Entry{{Kind: Create, Found: &Content{}}, swap("", "a")}, entries...)
	for i := range entries {
		e := &entries[i]
		e.Begin, e.End, e.Outcome = time.Unix(int64(2*i), 0), time.Unix(int64(2*i+1), 0), cmp.Or(e.Outcome, Done)
	}
	return entries
}

var (
	crash, recovery = Entry{Kind: Became, State: Failed}, Entry{Kind: Recovered, State: Running}
	takeover, told  = Entry{Kind: Recovered, State: Running, FilesLost: true}, Entry{Kind: Told}
	local, stored   = Entry{Kind: Snapshot, Snapshot: "s", Full: true}, Entry{Kind: Snapshot, Snapshot: "s", Full: true, Stored: true}
	rollback        = Entry{Kind: Rollback, Snapshot: "s"}
)

func TestWhatThePromisesAllowPasses(t *testing.T) {
	for name, entries := range map[string][]Entry{
		"a command wakes a session":          {{Kind: Suspend}, swap("a", "b"), {Kind: Get, State: Running}},
		"a rollback":                         {local, swap("a", "b"), rollback, swap("a", "c")},
		"a takeover loses what is not safe":  {swap("a", "b"), local, crash, takeover, told, swap("a", "c")},
		"a recovery boots the disk":          {local, swap("a", "b"), crash, recovery, {Kind: Swap, Wrote: "c", Found: &Content{Token: "b"}}},
		"a recovery resumes a checkpoint":    {swap("a", "b"), local, crash, recovery, swap("b", "c")},
		"an unsure write took effect":        {{Kind: Swap, Wrote: "b", Outcome: Unsure}, swap("b", "c")},
		"an unsure write did not":            {{Kind: Swap, Wrote: "b", Outcome: Unsure}, swap("a", "c")},
		"a snapshot that was deleted is not": {local, {Kind: DeleteSnapshot, Snapshot: "s"}, {Kind: Fork, Snapshot: "s", Outcome: Missing}},
	} {
		assert.NoError(t, Check(sequential(entries...)), name)
	}
}

func TestEachBrokenPromiseIsFound(t *testing.T) {
	for name, entries := range map[string][]Entry{
		"a write is lost in silence":          {swap("a", "b"), swap("a", "c")},
		"a suspend loses memory":              {{Kind: Suspend}, {Kind: Swap, Wrote: "b", Found: &Content{Token: "a"}}},
		"a recovery passes a suspend":         {swap("a", "b"), {Kind: Suspend}, {Kind: Restore}, crash, takeover, told, swap("a", "c")},
		"a recovery passes a stored snapshot": {swap("a", "b"), stored, crash, takeover, told, swap("a", "c")},
		"or does so once another is deleted":  {swap("a", "b"), {Kind: Suspend}, swap("b", "c"), local, {Kind: DeleteSnapshot, Snapshot: "s"}, crash, takeover, told, swap("a", "d")},
		"a crash takes files back":            {local, swap("a", "b"), crash, recovery, swap("a", "c")},
		"a restore after a crash does":        {local, swap("a", "b"), crash, {Kind: Restore}, swap("a", "c")},
		"nobody is told of lost files":        {local, swap("a", "b"), crash, takeover, swap("a", "c")},
		"a recovery follows no failure":       {swap("a", "b"), recovery, swap("a", "c")},
		"a snapshot differs":                  {local, swap("a", "b"), {Kind: Fork, Snapshot: "s", Found: &Content{"b", true}}},
		"a snapshot is lost":                  {stored, {Kind: Fork, Snapshot: "s", Outcome: Missing}},
		"a rollback does nothing":             {local, swap("a", "b"), rollback, swap("b", "c")},
		"a failed call takes effect":          {{Kind: Pause, Outcome: Undone}, {Kind: Get, State: Paused}},
		"a refusal names another state":       {{Kind: Pause, Outcome: Undone, State: Suspended}},
		"a deleted session returns":           {{Kind: Delete}, {Kind: Get, State: Running}},
		"a session vanishes":                  {{Kind: Get, Outcome: Missing}},
	} {
		assert.ErrorContains(t, Check(sequential(entries...)), "\n! ", name)
	}
}

func TestCallsThatOverlapMayTakeEffectInEitherOrder(t *testing.T) {
	entries := sequential(Entry{Kind: Pause}, Entry{Kind: Get, State: Running})
	assert.Error(t, Check(entries))
	entries[2].End = entries[3].End
	assert.NoError(t, Check(entries))
}

func TestADiskSnapshotMayLackOnlyASwapThatIsUnderWay(t *testing.T) {
	entries := sequential(swap("a", "b"), Entry{Kind: Fork, Found: &Content{"b", true}},
		Entry{Kind: Snapshot, Snapshot: "s"}, Entry{Kind: Fork, Snapshot: "s", Found: &Content{Token: "a"}})
	assert.Error(t, Check(entries))
	entries[2].End = entries[4].End
	assert.NoError(t, Check(entries))
}

func TestASwapThatARecoveryBringsBackMayNotHaveReachedTheDisk(t *testing.T) {
	diskHas := func(token string) error {
		return Check(sequential(swap("a", "b"), stored, swap("b", "c"), crash, takeover, told,
			Entry{Kind: Swap, Wrote: "d", Outcome: Unsure}, crash, takeover, told, Entry{Kind: Fork, Found: &Content{"d", true}},
			Entry{Kind: Snapshot, Snapshot: "disk"}, Entry{Kind: Fork, Snapshot: "disk", Found: &Content{Token: token}}))
	}
	assert.NoError(t, diskHas("b"))
	assert.Error(t, diskHas("a"), "that is from before the stored snapshot")
}

// snapshotDuringSwap is a full snapshot that falls within a swap, before or after that has started.
func snapshotDuringSwap(afterStart bool, later ...Entry) []Entry {
	entries := sequential(append([]Entry{swap("a", "b"), local}, later...)...)
	swap, snapshot := &entries[2], entries[3]
	if swap.Started, swap.End = swap.End, snapshot.End; !afterStart {
		swap.Started = snapshot.End
	}
	return entries
}

func forkFinds(snapshot, token string) Entry {
	return Entry{Kind: Fork, Snapshot: snapshot, Found: &Content{token, true}}
}

func TestOnlyASwapThatHadNotStartedMayBeMissingFromACopy(t *testing.T) {
	for name, later := range map[string][]Entry{
		"forks":      {forkFinds("s", "a"), forkFinds("s", "b")},
		"a rollback": {rollback, swap("a", "c")},
	} {
		assert.NoError(t, Check(snapshotDuringSwap(false, later...)), name)
		assert.Error(t, Check(snapshotDuringSwap(true, later...)), name)
	}
}

func TestTheFirstLookAtACopySettlesWhatItHolds(t *testing.T) {
	again := Entry{Kind: Snapshot, Snapshot: "again", Full: true}
	assert.NoError(t, Check(snapshotDuringSwap(false, rollback, forkFinds("", "b"), again, forkFinds("again", "b"))))
	assert.Error(t, Check(snapshotDuringSwap(false, rollback, forkFinds("", "b"), again, forkFinds("again", "a"))))
}

func TestASwapWithNoAnswerDoesNotExcuseAStaleRestoreLater(t *testing.T) {
	restoreFinds := func(token string) error {
		return Check(sequential(Entry{Kind: Swap, Wrote: "b", Outcome: Unsure}, forkFinds("", "b"), local, rollback, swap(token, "c")))
	}
	assert.NoError(t, restoreFinds("b"))
	assert.Error(t, restoreFinds("a"))
}

func TestManyUnsureWritesCanBeFollowed(t *testing.T) {
	var entries []Entry
	for i := range 60 {
		entries = append(entries, Entry{Kind: Swap, Wrote: strconv.Itoa(i), Outcome: Unsure})
	}
	assert.NoError(t, Check(sequential(append(entries, crash, takeover, told, swap("30", "b"))...)))
}

func TestAlternatingHeartbeatsAreTwoSandboxes(t *testing.T) {
	for connections, twice := range map[string]bool{"a a b b c": false, "a b b a a c": false, "a b a a b": true} {
		var p Heartbeats
		for connection := range strings.FieldsSeq(connections) {
			p.Record("one", connection)
			p.Record("another", "z")
		}
		assert.Equal(t, twice, p.Check() != nil, connections)
	}
}
