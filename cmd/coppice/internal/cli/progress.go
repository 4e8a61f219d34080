package cli

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
	"google.golang.org/grpc"
)

const (
	// Work that ends sooner than these shows nothing.
	spinnerAfter = 500 * time.Millisecond
	lineEvery    = 10 * time.Second

	spinnerEvery  = 100 * time.Millisecond
	spinnerFrames = `|/-\`
	clearLine     = "\r\x1b[K"
)

// progress shows on standard error that slow work is going on: a spinner on a
// terminal, and elsewhere a line now and then.
type progress struct {
	doing       string
	done, total atomic.Uint64 // bytes, where they are known
	// stop returns once the line is cleared. It may be called again.
	stop func()
}

func startProgress(doing string) *progress {
	p := &progress{doing: escape(doing, "")}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	p.stop = sync.OnceFunc(func() {
		close(stopping)
		<-stopped
	})
	go func() {
		defer close(stopped)
		p.show(stopping)
	}()
	return p
}

func (p *progress) show(stopping <-chan struct{}) {
	stderr, start := int(os.Stderr.Fd()), time.Now()
	spin, wait := term.IsTerminal(stderr) && os.Getenv("TERM") != "dumb", lineEvery
	if spin {
		wait = spinnerAfter
	}
	for frame := 0; ; frame++ {
		select {
		case <-stopping:
			if spin && frame > 0 {
				fmt.Fprint(os.Stderr, clearLine)
			}
			return
		case <-time.After(wait):
		}
		line := p.line(time.Since(start))
		if !spin {
			fmt.Fprintln(os.Stderr, "coppice:", line)
			continue
		}
		// A line that wrapped could not be cleared.
		if width, _, _ := term.GetSize(stderr); width > 3 {
			line = fmt.Sprintf("%.*s", width-3, line)
		}
		fmt.Fprintf(os.Stderr, "%s%c %s", clearLine, spinnerFrames[frame%len(spinnerFrames)], line)
		wait = spinnerEvery
	}
}

func (p *progress) line(elapsed time.Duration) string {
	line := p.doing
	if done, total := p.done.Load(), p.total.Load(); done > 0 && done <= total {
		line += fmt.Sprintf(": %s of %s, %.0f%%", formatSize(done), formatSize(total), 100*float64(done)/float64(total))
	} else if done > 0 {
		line += ": " + formatSize(done)
	}
	return fmt.Sprintf("%s (%s)", line, elapsed.Truncate(time.Second))
}

// call makes one call of the API, with progress if it is slow.
func call[Request, Response any](ctx context.Context, doing string,
	method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (Response, error) {
	defer startProgress(doing).stop()
	return method(ctx, request)
}
