// Coppice-selftest is the program behind `coppice doctor --self-test`. It runs the checks in a
// confined copy of itself, removes what that leaves, and prints the report.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/coppice/coppice/cmd/coppice-selftest/internal/checks"
	"github.com/coppice/coppice/cmd/coppice-selftest/internal/confine"
	"github.com/coppice/coppice/cmd/coppice-selftest/internal/report"
	"github.com/coppice/coppice/cmd/coppice-selftest/internal/scratch"
)

// maxTimeoutScale keeps every scaled timeout within a time.Duration.
const maxTimeoutScale = 1000

type options struct {
	dir, version, configFile, isolation string
	timeoutScale                        float64
	json                                bool
}

func main() {
	confine.Main(func() error { return checks.Run(os.Stdout) })

	var o options
	flag.StringVar(&o.dir, "dir", "", "the `directory` to work in, which is made and removed")
	flag.StringVar(&o.version, "version", "", "the `version` of Coppice")
	flag.StringVar(&o.configFile, "config", "", "a YAML `file` of settings")
	flag.StringVar(&o.isolation, "isolation", "", "the isolation `driver`")
	flag.Float64Var(&o.timeoutScale, "timeout-scale", 1, "the `factor` for every timeout")
	flag.BoolVar(&o.json, "json", false, "print JSON")
	flag.Parse()

	// With SIGPIPE, a reader that has gone cannot end the program before it has cleaned up.
	signals := []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGPIPE}
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "coppice:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	if !filepath.IsAbs(o.dir) {
		return errors.New("run this program as `coppice doctor --self-test`")
	}
	if math.IsNaN(o.timeoutScale) || o.timeoutScale <= 0 || o.timeoutScale > maxTimeoutScale {
		return fmt.Errorf("--timeout-scale must be above 0 and at most %d, not %v", maxTimeoutScale, o.timeoutScale)
	}
	input, err := checks.Input(o.configFile, o.isolation, o.timeoutScale)
	if err != nil {
		return err
	}
	dir, err := scratch.Claim(o.dir)
	if err != nil {
		return err
	}
	result := report.Report{Version: o.version, Time: time.Now().UTC().Truncate(time.Second), Host: report.ThisHost()}
	var output bytes.Buffer
	stopped := confine.Run(ctx, dir.Files(), bytes.NewReader(input), &output)
	if ctx.Err() != nil {
		stopped = context.Cause(ctx)
	}
	// Each line has the results so far, and the last may have been cut off.
	for line := range bytes.Lines(output.Bytes()) {
		var latest report.Results
		if json.Unmarshal(line, &latest) == nil {
			result.Results = latest
		}
	}
	if stopped != nil {
		result.Checks = append(result.Checks, report.NewCheck("self-test/finish", stopped))
	}
	result.Checks = append(result.Checks, report.NewCheck("self-test/clean-up", dir.Remove()))

	write := result.WriteText
	if o.json {
		write = result.WriteJSON
	}
	return errors.Join(write(os.Stdout), result.Err())
}
