// Command bench measures Coppice through its public API, on a throwaway stack, and
// sets each figure beside a baseline from the same run. docs/performance.md has
// the method.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/bench/https"
	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/bench/rows"
	"github.com/coppice/coppice/bench/trials"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
)

const httpsRow = "https"

func main() {
	isolation := flag.String("isolation", stack.Isolation(), "the isolation `driver`")
	samples := flag.Int("samples", report.PercentileSamples, "how many `times` to measure the quick rows; slow ones get a share")
	only := flag.String("rows", "", "measure only the rows whose name matches this `regexp`")
	file := flag.String("json", "bench.json", "write the results to this `file` too")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *isolation, *samples, *only, *file)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, isolation string, samples int, only, file string) (err error) {
	if samples < 1 || flag.NArg() > 0 {
		return errors.New("-samples must be at least 1, and there are no arguments: see -help")
	}
	chosen, err := choose(only)
	if err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "Starting a stack.")
	outer := &rig.Bench{Ctx: ctx, Samples: samples}
	defer func() { err = errors.Join(err, outer.CleanUp()) }()
	dir, err := os.MkdirTemp("", "coppice-site-")
	if err != nil {
		return err
	}
	outer.Later(func() error { return os.RemoveAll(dir) })
	token := rand.Text()
	server, err := site.Serve("api.bench.test", dir, https.API(token))
	if err != nil {
		return err
	}
	defer server.Close()
	options := stack.Options{Isolation: isolation, Settings: map[string]any{
		// The idle sessions reserve more memory than the defaults allow on a small host.
		"node.pool_size": rig.PoolSize, "node.cpu_overcommit": 1000, "node.memory_overcommit": 100, "node.disk_overcommit": 1000,
	}}
	server.Connect(&options)
	b, err := outer.StartStack(options)
	if err != nil {
		return err
	}
	results, err := newReport(b)
	if err != nil {
		return err
	}

	// A row that fails does not stop the others.
	attempt := func(name string, measure func() error) {
		if !chosen(name) || ctx.Err() != nil {
			return
		}
		fmt.Fprintf(os.Stderr, "%s Measuring %s.\n", time.Now().Format(time.TimeOnly), name)
		if failure := errors.Join(measure(), b.CleanUp(), results.Save(file)); failure != nil {
			fmt.Fprintln(os.Stderr, "That failed:", failure)
			err = errors.Join(err, fmt.Errorf("%s: %w", name, failure))
		}
	}
	for _, row := range rows.All {
		attempt(row.Name, func() error {
			result, err := row.Measure(b)
			if err == nil {
				results.Rows = append(results.Rows, result)
			}
			return err
		})
	}
	attempt(httpsRow, func() (err error) {
		results.HTTPS, err = https.Measure(b, server, token, max(1, samples/40))
		return err
	})
	for _, t := range trials.All {
		attempt(t.Name, func() error {
			figures, err := t.Run(b)
			for i := 0; i < len(figures) && err == nil; i++ {
				results.Trials = append(results.Trials, figures[i].Named(cmp.Or(figures[i].Name, t.Name)))
			}
			return err
		})
	}
	return errors.Join(err, ctx.Err(), results.Print(os.Stdout))
}

// choose returns a filter that selects rows by name.
func choose(only string) (func(name string) bool, error) {
	pattern, err := regexp.Compile(only)
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	names := []string{httpsRow}
	for _, row := range rows.All {
		names = append(names, row.Name)
	}
	for _, t := range trials.All {
		names = append(names, t.Name)
	}
	if !slices.ContainsFunc(names, pattern.MatchString) {
		return nil, fmt.Errorf("-rows %q matches none of %q", only, names)
	}
	return pattern.MatchString, nil
}

func newReport(b *rig.Bench) (*report.Report, error) {
	node, err := b.Node()
	if err != nil {
		return nil, err
	}
	var system unix.Utsname
	err = unix.Uname(&system)
	return &report.Report{
		Version: 1, Time: time.Now().UTC(), Isolation: node.GetIsolation(), Kernel: unix.ByteSliceToString(system.Release[:]),
		CPUs: node.GetCapacity().GetCpus(), MemoryBytes: node.GetCapacity().GetMemoryBytes(),
	}, err
}
