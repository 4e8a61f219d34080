package output

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

const (
	// Nothing is shown for work that finishes sooner than these.
	spinnerAfter = 500 * time.Millisecond
	lineEvery    = 10 * time.Second

	spinnerEvery  = 100 * time.Millisecond
	spinnerFrames = `|/-\`
	clearLine     = "\r\x1b[K"
)

// Progress shows on standard error that slow work is going on. On a terminal it is a spinner,
// and otherwise a line every ten seconds.
type Progress struct {
	// Done and Total are in bytes, and zero if they are not known.
	Done, Total atomic.Uint64
	// Stop returns once the line has been cleared. It may be called more than once.
	Stop func()

	activity string
}

// StartProgress shows progress until Stop is called.
func StartProgress(activity string) *Progress {
	p := &Progress{activity: Escape(activity, "")}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	p.Stop = sync.OnceFunc(func() {
		close(stopping)
		<-stopped
	})
	go func() {
		defer close(stopped)
		p.show(stopping)
	}()
	return p
}

func (p *Progress) show(stopping <-chan struct{}) {
	stderr, start := int(os.Stderr.Fd()), time.Now()
	spin, wait := canClearLine() && os.Getenv("TERM") != "dumb", lineEvery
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

func (p *Progress) line(elapsed time.Duration) string {
	line := p.activity
	if done, total := p.Done.Load(), p.Total.Load(); done > 0 && done <= total {
		line += fmt.Sprintf(": %s of %s, %.0f%%", Size(done), Size(total), 100*float64(done)/float64(total))
	} else if done > 0 {
		line += ": " + Size(done)
	}
	return fmt.Sprintf("%s (%s)", line, elapsed.Truncate(time.Second))
}
