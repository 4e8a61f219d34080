// Package builds runs template builds for E2B's SDKs. A build's state is in the edge's memory, so
// all requests about it must reach the same edge.
package builds

import (
	"bytes"
	"context"
	"crypto/tls"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/upstream"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxTime is a build's timeout, counted from its start. keptFor is how long its status stays
	// available after it ends.
	maxTime, keptFor = 2 * time.Hour, 10 * time.Minute
	maxBuilds        = 256
	maxRunning       = 4
	maxLog           = 4 << 20
	maxLine          = 4 << 10
	linesPerPage     = 1000
	// abandonedAfter is how long a build's tags are listed while its recipe has not come.
	abandonedAfter = 5 * time.Minute
)

// Builds holds the edge's current and recent builds.
type Builds struct {
	lifetime           context.Context
	api                *client.Client
	registry           http.RoundTripper
	dir                string
	running, uploading chan struct{}

	mu   sync.Mutex
	byID map[string]*Build
}

// New returns an empty set of builds, which keeps uploaded files in dir.
func New(lifetime context.Context, api *client.Client, registries *upstream.Dialer, dir string) *Builds {
	b := &Builds{lifetime: lifetime, api: api, dir: dir, running: make(chan struct{}, maxRunning), uploading: make(chan struct{}, maxRunning), byID: map[string]*Build{}, registry: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: registries.Roots}, IdleConnTimeout: time.Minute, ResponseHeaderTimeout: time.Minute,
		DialContext: registries.DialContext,
	}}
	go b.sweep()
	return b
}

// Build is one template build.
type Build struct {
	ID    string
	Names []string
	Added time.Time

	all    *Builds
	owner  string
	size   *coppicev1.Size
	egress *coppicev1.Egress
	start  sync.Once
	expiry *time.Timer

	mu       sync.Mutex
	progress Progress
	partial  []byte
	logged   int
}

// Progress is a build's status, in E2B's format.
type Progress struct {
	TemplateID string   `json:"templateID"`
	BuildID    string   `json:"buildID"`
	Status     string   `json:"status"`
	Logs       []string `json:"logs"`
	Entries    []Entry  `json:"logEntries"`
	Reason     *Reason  `json:"reason,omitempty"`
}

// Entry is a line of a build's log.
type Entry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
}

// Reason is why a build has failed.
type Reason struct {
	Message string `json:"message"`
	// Step is "base", a number from 1, or "finalize".
	Step string `json:"step"`
}

// Add registers a new build, which waits for its recipe, and returns its id.
func (b *Builds) Add(owner string, names []string, size *coppicev1.Size, egress *coppicev1.Egress) (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.byID) >= maxBuilds && !b.forgetOldestEnded() {
		return "", status.Errorf(codes.ResourceExhausted, "the edge has reached its maximum number of concurrent template builds, %d: wait for some to end", maxBuilds)
	}
	id := newID()
	b.byID[id] = &Build{ID: id, Names: names, Added: time.Now(), all: b, owner: owner, size: size, egress: egress, progress: Progress{Status: "waiting"}, expiry: time.AfterFunc(maxTime+keptFor, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.byID, id)
	})}
	return id, nil
}

// forgetOldestEnded makes room for a build. The caller must hold mu.
func (b *Builds) forgetOldestEnded() bool {
	for _, id := range slices.Sorted(maps.Keys(b.byID)) {
		if state := b.byID[id].status(); state == "ready" || state == "error" {
			b.byID[id].expiry.Stop()
			delete(b.byID, id)
			return true
		}
	}
	return false
}

// Pending returns an owner's builds that have not ended, oldest first.
func (b *Builds) Pending(owner string) (pending []*Build) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(b.byID)) {
		build := b.byID[id]
		if state := build.status(); build.owner == owner && (state == "building" || state == "waiting" && time.Since(build.Added) < abandonedAfter) {
			pending = append(pending, build)
		}
	}
	return pending
}

func (b *Build) status() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.progress.Status
}

// Find returns one of an owner's builds.
func (b *Builds) Find(owner, id string) (*Build, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if build := b.byID[id]; build != nil && build.owner == owner {
		return build, nil
	}
	return nil, status.Error(codes.NotFound, "the build was not found: it ended long ago, or the edge was restarted")
}

// Start runs the build in the background, at most once. It uses ctx's values but not its
// cancellation.
func (b *Build) Start(ctx context.Context, recipe Recipe) {
	go b.start.Do(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), maxTime)
		defer cancel()
		defer context.AfterFunc(b.all.lifetime, cancel)()
		b.setStatus("building", nil)
		b.all.running <- struct{}{}
		step, err := b.run(ctx, recipe)
		<-b.all.running
		if b.expiry.Reset(keptFor); err != nil {
			b.setStatus("error", &Reason{Message: status.Convert(err).Message(), Step: step})
		} else {
			b.setStatus("ready", nil)
		}
	})
}

func (b *Build) setStatus(state string, reason *Reason) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.partial) > 0 {
		b.addLine(b.partial)
	}
	b.progress.Status, b.progress.Reason, b.partial = state, reason, nil
}

// Write adds to the log.
func (b *Build) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for piece := range bytes.Lines(p) {
		if b.partial = append(b.partial, piece...); bytes.HasSuffix(piece, []byte("\n")) || len(b.partial) > maxLine {
			b.addLine(bytes.TrimRight(b.partial, "\r\n"))
			b.partial = nil
		}
	}
	return len(p), nil
}

func (b *Build) addLine(line []byte) {
	const overhead = 64
	if b.logged > maxLog {
		return
	}
	if b.logged += overhead + len(line); b.logged > maxLog {
		line = []byte("The rest of the log is left out.")
	}
	b.progress.Entries = append(b.progress.Entries, Entry{Timestamp: time.Now().UTC(), Level: "info", Message: string(line)})
}

// Progress returns the build's status, with the log lines from offset on.
func (b *Build) Progress(offset int) Progress {
	b.mu.Lock()
	defer b.mu.Unlock()
	progress := b.progress
	rest := progress.Entries[min(offset, len(progress.Entries)):]
	progress.Logs, progress.Entries = []string{}, append([]Entry{}, rest[:min(len(rest), linesPerPage)]...)
	// Report the build as running until the log has been read, since an SDK stops polling when it
	// ends.
	if len(rest) > linesPerPage {
		progress.Status, progress.Reason = "building", nil
	}
	return progress
}
