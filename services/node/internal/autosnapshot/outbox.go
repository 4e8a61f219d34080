package autosnapshot

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// fileName is the name of an entry's file: session, generation, sequence and organisation.
// It is a stored format.
const fileName = "%s %d %d %s"

// sandboxKey is a SandboxRef that can be a map key.
type sandboxKey struct {
	organisation, sessionID string
	generation              uint64
}

func keyOf(ref *nodev1.SandboxRef) sandboxKey {
	return sandboxKey{ref.GetOrganisation(), ref.GetSessionId(), ref.GetGeneration()}
}

func (k sandboxKey) ref() *nodev1.SandboxRef {
	return &nodev1.SandboxRef{Organisation: k.organisation, SessionId: k.sessionID, Generation: k.generation}
}

// entry is a tick that no scheduler has acknowledged.
type entry struct {
	sandbox  sandboxKey
	sequence uint64

	// The remaining fields are not stored. A restart loses a failure, which the next tick repeats.
	full     bool
	finished bool
	duration time.Duration
	failure  string
}

func (e entry) snapshotID() string {
	return ids.Tick(e.sandbox.sessionID, e.sandbox.generation, e.sequence)
}

// outbox holds the unacknowledged ticks. Each has an empty file, which is created before the
// snapshot is taken. The snapshot commits the filesystem's transaction, so even after a power
// cut there is no snapshot without its file.
type outbox struct {
	dir string
	// ready receives a value when a tick has finished.
	ready chan struct{}

	mu sync.Mutex
	// entries has each sandbox's ticks, oldest first.
	entries map[sandboxKey][]entry
}

func openOutbox(dir string) (*outbox, error) {
	o := &outbox{dir: dir, ready: make(chan struct{}, 1), entries: map[sandboxKey][]entry{}}
	files, err := os.ReadDir(dir)
	for _, file := range files {
		var e entry
		if _, err := fmt.Sscanf(file.Name(), fileName, &e.sandbox.sessionID, &e.sandbox.generation, &e.sequence, &e.sandbox.organisation); err != nil {
			slog.Warn("ignoring a file that does not name a tick", "file", filepath.Join(dir, file.Name()))
			continue
		}
		o.finish(e)
	}
	return o, err
}

func (o *outbox) path(e entry) string {
	return filepath.Join(o.dir, fmt.Sprintf(fileName, e.sandbox.sessionID, e.sandbox.generation, e.sequence, e.sandbox.organisation))
}

// begin adds a tick that is about to be taken.
func (o *outbox) begin(e entry) error {
	o.put(e)
	return os.WriteFile(o.path(e), nil, 0o600)
}

// finish stores a tick's result, and has it reported.
func (o *outbox) finish(e entry) {
	e.finished = true
	o.put(e)
	select {
	case o.ready <- struct{}{}:
	default:
	}
}

func (o *outbox) put(e entry) {
	o.mu.Lock()
	defer o.mu.Unlock()
	entries := append(o.without(e), e)
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Compare(a.sequence, b.sequence) })
	o.entries[e.sandbox] = entries
}

// remove forgets a tick. If its file stays, the tick is merely reported again after a restart.
func (o *outbox) remove(e entry) {
	if err := os.Remove(o.path(e)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("could not remove a tick from the outbox", "error", err)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.entries[e.sandbox] = o.without(e); len(o.entries[e.sandbox]) == 0 {
		delete(o.entries, e.sandbox)
	}
}

// without returns a copy of the other entries of e's sandbox. The caller holds mu.
func (o *outbox) without(e entry) []entry {
	return slices.DeleteFunc(slices.Clone(o.entries[e.sandbox]), func(other entry) bool { return other.sequence == e.sequence })
}

// of returns a sandbox's entries, which the caller must not change.
func (o *outbox) of(key sandboxKey) []entry {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.entries[key]
}

// sandboxes lists those that have entries.
func (o *outbox) sandboxes() []sandboxKey {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.entries))
}
