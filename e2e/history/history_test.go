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

// inTurn is a new session's entries, each of which ends before the next begins.
func inTurn(entries ...Entry) []Entry {
	entries = append([]Entry{{Kind: Create, Found: &Content{}}, swap("", "a")}, entries...)
	for i := range entries {
		e := &entries[i]
		e.Begin, e.End, e.Outcome = time.Unix(int64(2*i), 0), time.Unix(int64(2*i+1), 0), cmp.Or(e.Outcome, Done)
	}
	return entries
}

var (
	crash, recovery = Entry{Kind: Became, State: Failed}, Entry{Kind: Recovered, State: Running}
	local, stored   = Entry{Kind: Snapshot, Snapshot: "s", Full: true}, Entry{Kind: Snapshot, Snapshot: "s", Full: true, Stored: true}
	rollback        = Entry{Kind: Rollback, Snapshot: "s"}
)

func TestWhatThePromisesAllowPasses(t *testing.T) {
	for name, entries := range map[string][]Entry{
		"a command wakes a session":          {{Kind: Suspend}, swap("a", "b"), {Kind: Get, State: Running}},
		"a rollback":                         {local, swap("a", "b"), rollback, swap("a", "c")},
		"a recovery loses what is not safe":  {swap("a", "b"), local, crash, recovery, swap("a", "c")},
		"an unsure write took effect":        {{Kind: Swap, Wrote: "b", Outcome: Unsure}, swap("b", "c")},
		"an unsure write did not":            {{Kind: Swap, Wrote: "b", Outcome: Unsure}, swap("a", "c")},
		"a snapshot that was deleted is not": {local, {Kind: Forget, Snapshot: "s"}, {Kind: Fork, Snapshot: "s", Outcome: Missing}},
	} {
		assert.NoError(t, Check(inTurn(entries...)), name)
	}
}

func TestEachBrokenPromiseIsFound(t *testing.T) {
	for name, entries := range map[string][]Entry{
		"a write is lost in silence":          {swap("a", "b"), swap("a", "c")},
		"a suspend loses memory":              {{Kind: Suspend}, {Kind: Swap, Wrote: "b", Found: &Content{Token: "a"}}},
		"a recovery passes a suspend":         {swap("a", "b"), {Kind: Suspend}, {Kind: Restore}, crash, recovery, swap("a", "c")},
		"a recovery passes a stored snapshot": {swap("a", "b"), stored, crash, recovery, swap("a", "c")},
		"or does so once another is deleted":  {swap("a", "b"), {Kind: Suspend}, swap("b", "c"), local, {Kind: Forget, Snapshot: "s"}, crash, recovery, swap("a", "d")},
		"a recovery follows no failure":       {swap("a", "b"), recovery, swap("a", "c")},
		"a snapshot differs":                  {local, swap("a", "b"), {Kind: Fork, Snapshot: "s", Found: &Content{"b", true}}},
		"a snapshot is lost":                  {stored, {Kind: Fork, Snapshot: "s", Outcome: Missing}},
		"a rollback does nothing":             {local, swap("a", "b"), rollback, swap("b", "c")},
		"a failed call takes effect":          {{Kind: Pause, Outcome: Undone}, {Kind: Get, State: Paused}},
		"a refusal names another state":       {{Kind: Pause, Outcome: Undone, State: Suspended}},
		"a deleted session returns":           {{Kind: Delete}, {Kind: Get, State: Running}},
		"a session vanishes":                  {{Kind: Get, Outcome: Missing}},
	} {
		assert.ErrorContains(t, Check(inTurn(entries...)), "\n! ", name)
	}
}

func TestCallsThatOverlapMayTakeEffectInEitherOrder(t *testing.T) {
	entries := inTurn(Entry{Kind: Pause}, Entry{Kind: Get, State: Running})
	assert.Error(t, Check(entries))
	entries[2].End = entries[3].End
	assert.NoError(t, Check(entries))
}

func TestADiskSnapshotMayLackOnlyASwapThatIsUnderWay(t *testing.T) {
	entries := inTurn(swap("a", "b"), Entry{Kind: Fork, Found: &Content{"b", true}},
		Entry{Kind: Snapshot, Snapshot: "s"}, Entry{Kind: Fork, Snapshot: "s", Found: &Content{Token: "a"}})
	assert.Error(t, Check(entries))
	entries[2].End = entries[4].End
	assert.NoError(t, Check(entries))
}

func TestASwapThatARecoveryBringsBackMayNotHaveReachedTheDisk(t *testing.T) {
	diskHas := func(token string) error {
		return Check(inTurn(swap("a", "b"), stored, swap("b", "c"), crash, recovery,
			Entry{Kind: Swap, Wrote: "d", Outcome: Unsure}, crash, recovery, Entry{Kind: Fork, Found: &Content{"d", true}},
			Entry{Kind: Snapshot, Snapshot: "disk"}, Entry{Kind: Fork, Snapshot: "disk", Found: &Content{Token: token}}))
	}
	assert.NoError(t, diskHas("b"))
	assert.Error(t, diskHas("a"), "that is from before the stored snapshot")
}

func TestOnlyASwapInMidFlightMayDifferBetweenForks(t *testing.T) {
	forks := func(during bool) error {
		entries := inTurn(swap("a", "b"), Entry{Kind: Snapshot, Snapshot: "s", Full: true},
			Entry{Kind: Fork, Snapshot: "s", Found: &Content{"a", true}}, Entry{Kind: Fork, Snapshot: "s", Found: &Content{"b", true}})
		if snapshot := len(entries) - 3; during {
			entries[snapshot-1].End = entries[snapshot].End
		}
		return Check(entries)
	}
	assert.NoError(t, forks(true))
	assert.Error(t, forks(false))
}

func TestManyUnsureWritesCanBeFollowed(t *testing.T) {
	var entries []Entry
	for i := range 60 {
		entries = append(entries, Entry{Kind: Swap, Wrote: strconv.Itoa(i), Outcome: Unsure})
	}
	assert.NoError(t, Check(inTurn(append(entries, crash, recovery, swap("30", "b"))...)))
}

func TestPulsesThatAlternateAreTwoSandboxes(t *testing.T) {
	for connections, twice := range map[string]bool{"a a b b c": false, "a b b a a c": false, "a b a a b": true} {
		var p Pulses
		for connection := range strings.FieldsSeq(connections) {
			p.Hear("one", connection)
			p.Hear("another", "z")
		}
		assert.Equal(t, twice, p.Check() != nil, connections)
	}
}
