// Package builds runs the template builds that E2B's SDKs ask for. A build lives in the
// edge's memory, so its caller must keep to one edge.
package builds

import (
	"bytes"
	"context"
	"crypto/tls"
	"net/http"
	"sync"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/upstream"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxTime is how long after it was asked for a build is ended, and keptFor how long it is then known.
	maxTime, keptFor = 2 * time.Hour, 10 * time.Minute
	maxKnown         = 256
	maxRunning       = 4
	maxLog           = 4 << 20
	maxLine          = 4 << 10
	linesAtOnce      = 1000
)

// Builds is those that the edge knows.
type Builds struct {
	life               context.Context
	api                *client.Client
	registry           http.RoundTripper
	dir                string
	running, uploading chan struct{}

	mu   sync.Mutex
	byID map[string]*Build
}

// New returns no builds. Their files go to dir.
func New(life context.Context, api *client.Client, registries *upstream.Dialer, dir string) *Builds {
	b := &Builds{life: life, api: api, dir: dir, running: make(chan struct{}, maxRunning), uploading: make(chan struct{}, maxRunning), byID: map[string]*Build{}, registry: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: registries.Roots}, IdleConnTimeout: time.Minute, ResponseHeaderTimeout: time.Minute,
		DialContext: registries.DialContext,
	}}
	go b.sweep()
	return b
}

// Build is one of them.
type Build struct {
	all    *Builds
	owner  string
	names  []string
	size   *coppicev1.Size
	egress *coppicev1.Egress
	start  sync.Once
	forget *time.Timer

	mu       sync.Mutex
	progress Progress
	partial  []byte
	logged   int
}

// Progress is how far a build has come, in E2B's words.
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

// Add returns the id of a new build, which waits for its recipe.
func (b *Builds) Add(owner string, names []string, size *coppicev1.Size, egress *coppicev1.Egress) (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.byID) >= maxKnown {
		return "", status.Errorf(codes.ResourceExhausted, "the edge knows %d builds, which is the most: wait for some to end", maxKnown)
	}
	id := uuid.NewString()
	b.byID[id] = &Build{all: b, owner: owner, names: names, size: size, egress: egress, progress: Progress{Status: "waiting"}, forget: time.AfterFunc(maxTime+keptFor, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.byID, id)
	})}
	return id, nil
}

// Find returns one of an owner's builds.
func (b *Builds) Find(owner, id string) (*Build, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if build := b.byID[id]; build != nil && build.owner == owner {
		return build, nil
	}
	return nil, status.Error(codes.NotFound, "the build is not known: it ended long ago, or the edge was restarted")
}

// Start runs the build once, with the values of ctx.
func (b *Build) Start(ctx context.Context, recipe Recipe) {
	go b.start.Do(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), maxTime)
		defer cancel()
		defer context.AfterFunc(b.all.life, cancel)()
		b.all.running <- struct{}{}
		b.setStatus("building", nil)
		step, err := b.run(ctx, recipe)
		<-b.all.running
		if b.forget.Reset(keptFor); err != nil {
			b.setStatus("error", &Reason{Message: status.Convert(err).Message(), Step: step})
		} else {
			b.setStatus("ready", nil)
		}
	})
}

func (b *Build) setStatus(word string, reason *Reason) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.partial) > 0 {
		b.addLine(b.partial)
	}
	b.progress.Status, b.progress.Reason, b.partial = word, reason, nil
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

// Progress holds the log's lines from an offset on.
func (b *Build) Progress(offset int) Progress {
	b.mu.Lock()
	defer b.mu.Unlock()
	progress := b.progress
	rest := progress.Entries[min(offset, len(progress.Entries)):]
	progress.Logs, progress.Entries = []string{}, append([]Entry{}, rest[:min(len(rest), linesAtOnce)]...)
	// An SDK may stop reading once the build has ended.
	if len(rest) > linesAtOnce {
		progress.Status, progress.Reason = "building", nil
	}
	return progress
}
