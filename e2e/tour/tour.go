// Package tour is the tour of `make demo`. It types what a user would, times each step
// and checks each claim, on a throwaway stack or on a deployment that is already there.
package tour

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
)

const stepTime = 2 * time.Minute

// Site is the HTTPS API that the tour calls. Every gateway must be set to reach it.
type Site struct {
	*site.Site
	token string
}

// Serve serves the site at an address of this machine, and keeps its certificate in dir.
func Serve(ip, dir string) (*Site, error) {
	token := rand.Text()
	server, err := site.ServeAt(ip, apiName, dir, api(token))
	return &Site{server, token}, err
}

// OnOneMachine runs the tour on a stack that is not up yet.
func OnOneMachine(ctx context.Context, s *stack.Stack) error {
	return onOneMachine(ctx, s, os.Stdout, runStep)
}

// Check is OnOneMachine without output. It hands each step to run, which must call it.
func Check(ctx context.Context, s *stack.Stack, run func(name string, step func() error) error) error {
	return onOneMachine(ctx, s, io.Discard, run)
}

// runner runs one step. Its error ends the tour.
type runner func(name string, step func() error) error

func runStep(_ string, step func() error) error { return step() }

func onOneMachine(ctx context.Context, s *stack.Stack, out io.Writer, run runner) error {
	server, err := Serve("127.0.0.1", filepath.Dir(s.DataDir))
	if err != nil {
		return err
	}
	defer server.Close()
	server.Connect(&s.Options)
	t := &tour{ctx: ctx, out: out, stack: s, hosts: func() []*stack.Stack { return []*stack.Stack{s} }, apiToken: server.token}
	return t.take(oneMachineSteps, run)
}

// Deployment is a Coppice that something other than `coppice up` runs.
type Deployment struct {
	// User is from stack.Attach.
	User *stack.Stack
	Site *Site
	// Volumes returns where this machine sees each node's volume now.
	Volumes func() []string
	// Restart restarts every service, and returns once they serve. It is called while
	// the session runs, and again while it is suspended.
	Restart func() error
}

// OnDeployment runs the tour on a deployment, and leaves that up.
func OnDeployment(ctx context.Context, d Deployment) error {
	t := &tour{ctx: ctx, out: os.Stdout, stack: d.User, restart: d.Restart, apiToken: d.Site.token}
	t.hosts = func() (hosts []*stack.Stack) {
		for _, volume := range d.Volumes() {
			host := &stack.Stack{}
			host.Config.Node.VolumeDir = volume
			hosts = append(hosts, host)
		}
		return hosts
	}
	return t.take(deploymentSteps, runStep)
}

// tour is what the steps share. After the first error its methods do nothing, so
// a step reads as a plain script.
type tour struct {
	ctx     context.Context
	out     io.Writer
	stack   *stack.Stack
	hosts   func() []*stack.Stack
	restart func() error
	err     error

	sessionID, token      string
	apiToken, placeholder string
}

func (t *tour) take(steps []step, run runner) error {
	for i, step := range steps {
		fmt.Fprintf(t.out, "\n%d. %s\n", i+1, step.title)
		began := time.Now()
		if err := run(step.name, func() error { step.run(t); return t.err }); err != nil {
			return err
		}
		fmt.Fprintf(t.out, "   Step %d took %s.\n", i+1, since(began))
	}
	return nil
}

// sandboxes lists the ids of the session's sandboxes, on all nodes.
func (t *tour) sandboxes() (ids []string) {
	for _, host := range t.hosts() {
		found, err := host.SandboxesOf(t.sessionID)
		t.err = errors.Join(t.err, err)
		for _, one := range found {
			ids = append(ids, one.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

// snapshotDir finds a snapshot of the session on the node that took it.
func (t *tour) snapshotDir(id string) (dir string) {
	for _, host := range t.hosts() {
		dir = host.Volume("snapshots", t.sessionID, id)
		if _, err := os.Stat(dir); err == nil {
			break
		}
	}
	return dir
}

// do shows a command line, and how long its action took.
func (t *tour) do(line string, action func() error) {
	if t.err == nil {
		t.err = t.ctx.Err()
	}
	if t.err != nil {
		return
	}
	fmt.Fprintf(t.out, "   $ %s", line)
	began := time.Now()
	t.err = action()
	fmt.Fprintf(t.out, "   # %s\n", since(began))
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
		fmt.Fprintln(t.out, "    ", strings.TrimSuffix(line, "\n"))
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
		fmt.Fprintln(t.out, "   ✓", claim)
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
