// Package history checks what clients saw of a deployment against its promises.
package history

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
)

// Kind is the type of a call or an event.
type Kind string

// The calls.
const (
	Create         Kind = "create"
	Get            Kind = "get"
	Swap           Kind = "swap"
	Pause          Kind = "pause"
	Resume         Kind = "resume"
	Suspend        Kind = "suspend"
	Restore        Kind = "restore"
	Snapshot       Kind = "snapshot"
	DeleteSnapshot Kind = "delete-snapshot"
	Rollback       Kind = "rollback"
	Fork           Kind = "fork"
	Delete         Kind = "delete"
)

// The events that nobody asked for.
const (
	// Became is a change of state alone.
	Became    Kind = "became"
	Recovered Kind = "recovered"
	// Rewound says that a restore which is under way took files back.
	Rewound Kind = "rewound"
)

// Told is a call's report that files went back.
const Told Kind = "told"

// Internal entries, which mark what must be true once a call is done.
const (
	// started follows the start of a swap, and written its end.
	started Kind = "started"
	written Kind = "written"
	// secured follows a full snapshot that was reported stored.
	secured Kind = "secured"
)

// Outcome is how a call ended.
type Outcome string

// The outcomes.
const (
	Done Outcome = "done"
	// Undone must have left the session as it was.
	Undone Outcome = "undone"
	// Unsure may have taken effect.
	Unsure Outcome = "unsure"
	// Missing says that the session, or the snapshot, does not exist.
	Missing Outcome = "missing"
)

// State is a session's, in the API's words.
type State string

// The states that are not transient.
const (
	Running   State = "running"
	Paused    State = "paused"
	Suspended State = "suspended"
	Failed    State = "failed"
	absent    State = ""
)

// Content is all that a session holds: the token that was last swapped in.
type Content struct {
	Token string
	// Remembered says that its memory has the token, as well as its disk.
	Remembered bool
}

// Entry is one call or event, which took effect at some instant from Begin to End.
type Entry struct {
	Session    string
	Kind       Kind
	Begin, End time.Time
	Outcome    Outcome
	// State is what a get, a refusal or an event said that the session was, if anything.
	State State
	// Snapshot is the one that it made or named.
	Snapshot     string
	Full, Stored bool
	// Wrote is the token that a swap put in.
	Wrote string
	// Started is when a swap's caller learnt that it had started in the guest, if it did.
	Started time.Time
	// FilesLost says that a recovery has admitted to taking files back.
	FilesLost bool
	// Found is what a swap took out, or what a new session began with, if that is known.
	Found *Content
	Error string

	// disturbed means that a swap was under way, which wakes the session as often as necessary.
	disturbed bool
}

func (e Entry) String() string {
	const clock = "15:04:05.000"
	text := fmt.Sprint(e.Begin.Format(clock), " ", e.End.Format(clock), " ", e.Kind, " ", e.Outcome, " ", e.State, " ", e.Snapshot, " ", e.Wrote)
	if e.Kind == Snapshot {
		text += fmt.Sprintf(" full=%t stored=%t", e.Full, e.Stored)
	}
	if !e.Started.IsZero() {
		text += " started=" + e.Started.Format(clock)
	}
	if e.FilesLost {
		text += " files-lost"
	}
	if e.Found != nil {
		text += fmt.Sprintf(" found=%v", *e.Found)
	}
	return strings.Join(strings.Fields(text+" "+e.Error), " ")
}

// Log is the history of many sessions. It is safe for concurrent use.
type Log struct {
	mu      sync.Mutex
	entries []Entry
}

// Add appends an entry.
func (l *Log) Add(e Entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, e)
}

// Entries returns all that were added.
func (l *Log) Entries() []Entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.entries)
}

// searchTime bounds the search for one session's order, which can be exponential.
const searchTime = time.Minute

// Check fails for each session whose entries have no order that the promises allow. A
// session with no Create is skipped.
func Check(entries []Entry) (faults error) {
	sessions := map[string][]Entry{}
	for _, e := range entries {
		sessions[e.Session] = append(sessions[e.Session], e)
	}
	for _, id := range slices.Sorted(maps.Keys(sessions)) {
		own := sessions[id]
		if !slices.ContainsFunc(own, func(e Entry) bool { return e.Kind == Create }) {
			continue
		}
		slices.SortFunc(own, func(a, b Entry) int { return a.Begin.Compare(b.Begin) })
		all := operations(own)
		if result, info := porcupine.CheckOperationsVerbose(model.ToModel(), all, searchTime); result != porcupine.Ok {
			faults = errors.Join(faults, fmt.Errorf("no order was found for what session %s did (%s):\n%s", id, result, describe(all, info)))
		}
	}
	return faults
}

func operations(entries []Entry) (all []porcupine.Operation) {
	add := func(e Entry, from, to time.Time) {
		all = append(all, porcupine.Operation{Input: e, Call: from.UnixNano(), Return: to.UnixNano()})
	}
	follow := func(e Entry, kind Kind, after time.Time) {
		e.Kind, e.Outcome, e.disturbed = kind, Done, e.disturbed && kind == secured
		add(e, after.Add(1), after.Add(1))
	}
	for _, e := range entries {
		overlaps := func(kind Kind) bool {
			return slices.ContainsFunc(entries, func(other Entry) bool {
				return other.Kind == kind && !other.Begin.After(e.End) && !other.End.Before(e.Begin)
			})
		}
		e.disturbed, e.FilesLost = overlaps(Swap), e.FilesLost || (e.Kind == Restore && overlaps(Rewound))
		if e.Kind == Swap {
			start := cmp.Or(e.Started, e.End)
			add(e, e.Begin, start)
			follow(e, started, start)
		} else {
			add(e, e.Begin, e.End)
		}
		switch {
		case e.Outcome != Done:
		case e.Kind == Swap:
			follow(e, written, e.End)
		case e.Kind == Snapshot && e.Full && e.Stored:
			follow(e, secured, e.End)
		}
	}
	return all
}

// describe lists the entries, and marks those that the longest order leaves out.
func describe(all []porcupine.Operation, info porcupine.LinearizationInfo) string {
	var longest []int
	for _, order := range info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	var text strings.Builder
	for i, op := range all {
		mark := "!"
		if slices.Contains(longest, i) {
			mark = " "
		}
		fmt.Fprintln(&text, mark, op.Input)
	}
	return text.String()
}
