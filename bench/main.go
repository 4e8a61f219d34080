// Command bench measures Coppice through its public API, on a throwaway stack, and
// sets each figure beside a baseline from the same run. docs/performance.md has
// the method.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
)

func main() {
	isolation := flag.String("isolation", stack.Isolation(), "the isolation `driver`")
	samples := flag.Int("samples", 200, "how many `times` to measure the quick rows; slow ones get a tenth")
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
	s, err := stack.New(stack.Options{Isolation: isolation})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()

	token := rand.Text()
	server, err := site.Serve("api.bench.test", filepath.Dir(s.DataDir), api(token))
	if err != nil {
		return err
	}
	defer server.Close()
	server.Connect(&s.Options)
	if err := s.Up(); err != nil {
		return err
	}

	b := &bench{Stack: s, ctx: ctx}
	report, err := b.newReport()
	if err != nil {
		return err
	}
	for _, row := range rows {
		if !chosen(row.name) {
			continue
		}
		count := samples
		if row.slow {
			count = max(1, samples/10)
		}
		fmt.Fprintf(os.Stderr, "Measuring %s, %d times.\n", row.name, count)
		result, err := b.measure(row, count)
		if err != nil {
			return fmt.Errorf("%s: %w", row.name, err)
		}
		report.Rows = append(report.Rows, result)
	}
	if chosen(httpsRow) {
		rounds := max(1, samples/40)
		fmt.Fprintf(os.Stderr, "Measuring %s, %d times.\n", httpsRow, rounds)
		if report.HTTPS, err = b.measureHTTPS(server, token, rounds); err != nil {
			return fmt.Errorf("%s: %w", httpsRow, err)
		}
	}
	for _, t := range trials {
		if !chosen(t.name) {
			continue
		}
		fmt.Fprintf(os.Stderr, "Measuring %s.\n", t.name)
		result, err := b.try(t)
		if err != nil {
			return fmt.Errorf("%s: %w", t.name, err)
		}
		report.Trials = append(report.Trials, result)
	}
	return errors.Join(report.print(os.Stdout), report.save(file))
}

// choose returns what tells the rows to measure by their names.
func choose(only string) (func(name string) bool, error) {
	pattern, err := regexp.Compile(only)
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	names := []string{httpsRow}
	for _, row := range rows {
		names = append(names, row.name)
	}
	for _, t := range trials {
		names = append(names, t.name)
	}
	if !slices.ContainsFunc(names, pattern.MatchString) {
		return nil, fmt.Errorf("-rows %q matches none of %q", only, names)
	}
	return pattern.MatchString, nil
}
