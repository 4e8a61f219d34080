// Command demo is a tour of Coppice on a throwaway stack. It types what a user
// would, times each step and checks each claim.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
)

const stepTime = 2 * time.Minute

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "\nThe tour failed:", err)
		os.Exit(1)
	}
	fmt.Println("\nAll of that was real, and is gone again. For a stack of your own: sudo bin/coppice up")
}

func run(ctx context.Context) (err error) {
	s, err := stack.New(stack.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()

	t := &tour{ctx: ctx, stack: s, apiToken: rand.Text()}
	server, err := site.Serve(apiName, filepath.Dir(s.DataDir), api(t.apiToken))
	if err != nil {
		return err
	}
	defer server.Close()
	server.Connect(&s.Options)

	for i, step := range steps {
		fmt.Printf("\n%d. %s\n", i+1, step.title)
		began := time.Now()
		step.run(t)
		if t.err != nil {
			return t.err
		}
		fmt.Printf("   Step %d took %s.\n", i+1, since(began))
	}
	return nil
}

// tour is what the steps share. After the first error its methods do nothing, so
// a step reads as a plain script.
type tour struct {
	ctx   context.Context
	stack *stack.Stack
	err   error

	sessionID, token      string
	apiToken, placeholder string
}

// do shows a command line, and how long its action took.
func (t *tour) do(line string, action func() error) {
	if t.err == nil {
		t.err = t.ctx.Err()
	}
	if t.err != nil {
		return
	}
	fmt.Printf("   $ %s", line)
	began := time.Now()
	t.err = action()
	fmt.Printf("   # %s\n", since(began))
}

// coppice runs a command, and shows and returns its output.
func (t *tour) coppice(args ...string) (output string) {
	t.do("coppice "+quote(args), func() (err error) {
		ctx, cancel := context.WithTimeout(t.ctx, stack.Scaled(stepTime))
		defer cancel()
		output, err = t.stack.Coppice(ctx, args...)
		return err
	})
	for line := range strings.Lines(output) {
		fmt.Println("    ", strings.TrimSuffix(line, "\n"))
	}
	return output
}

// sh runs a script in the tour's session.
func (t *tour) sh(script string) string {
	return t.coppice("exec", "box", "--", "sh", "-c", script)
}

// check ends the tour unless a claim holds.
func (t *tour) check(holds bool, claim string) {
	switch {
	case t.err != nil:
	case holds:
		fmt.Println("   ✓", claim)
	default:
		t.err = errors.New("this is not so: " + claim)
	}
}

var plainWord = regexp.MustCompile(`^[\w./:=@-]+$`)

func quote(args []string) string {
	var words []string
	for _, word := range args {
		if !plainWord.MatchString(word) {
			word = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func since(began time.Time) time.Duration { return time.Since(began).Round(time.Millisecond) }
