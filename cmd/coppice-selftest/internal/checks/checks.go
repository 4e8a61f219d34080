// Package checks runs the parts of the self-test in order: doctor's checks, the driver's
// conformance suite, the tour and a short benchmark. It relies on package confine and package
// scratch to remove whatever a failure leaves.
package checks

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/bench/rows"
	"github.com/coppice/coppice/cmd/coppice-selftest/internal/report"
	"github.com/coppice/coppice/cmd/coppice-selftest/internal/scratch"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/e2e/tour"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/isolationtest"
)

const (
	// samples is odd, so that the median is one of them.
	samples = 7
	// rowTime is much longer than a row of the benchmark takes, so that only a hang exceeds it.
	rowTime  = 3 * time.Minute
	logLines = 10
)

// essentialCases are the conformance cases without which no stack can start. What follows them
// would only repeat their failure, after a long timeout.
var essentialCases = []string{"Describe", "Boot", "CheckpointAndRestore"}

type selfTest struct {
	*recorder
	conf         config.Config
	configFile   string
	timeoutScale float64
	stack        *stack.Stack
}

// Run reads what Input returned from standard input. It writes a line of report.Results, as JSON,
// whenever they change. A check that fails is no error.
func Run(results io.Writer) error {
	t := &selfTest{recorder: &recorder{out: json.NewEncoder(results)}, conf: config.Default()}
	if err := t.setUp(); err != nil {
		return err
	}
	if !t.doctor() || !t.conformance() {
		return nil
	}
	if !t.tour() || !t.benchmark() {
		// Logs are not for the report, since nothing vets what a plugin writes to them.
		fmt.Fprint(os.Stderr, "The services' logs end with:\n", t.stack.Logs(logLines))
	}
	return nil
}

// setUp points package stack at the installed programs and the operator's settings.
func (t *selfTest) setUp() error {
	var in input
	if err := yaml.NewDecoder(os.Stdin).Decode(&in); err != nil {
		return err
	}
	t.configFile, t.timeoutScale = filepath.Join(os.TempDir(), "settings.yaml"), in.TimeoutScale
	self, selfErr := os.Executable()
	settings, err := yaml.Marshal(in.Settings)
	if err := errors.Join(selfErr, err,
		os.WriteFile(t.configFile, settings, 0o600),
		t.conf.Load(t.configFile),
		os.Setenv("COPPICE_TEST_BIN", filepath.Dir(self)),
		os.Setenv("COPPICE_TEST_CONFIG", t.configFile),
		os.Setenv("COPPICE_TEST_TIMEOUT_SCALE", fmt.Sprint(in.TimeoutScale)),
	); err != nil {
		return err
	}
	t.stack, err = stack.New(stack.Options{})
	return err
}

// doctor checks the host and picks the driver.
func (t *selfTest) doctor() bool {
	fmt.Fprintln(os.Stderr, "Checking the host, and which driver works on it.")
	output, err := t.stack.Coppice(context.Background(), "doctor", "--json", "--config", t.configFile, "--listen", "127.0.0.1:0")
	if invalid := json.Unmarshal([]byte(output), &t.results); invalid != nil {
		return t.add("doctor", errors.Join(err, invalid))
	}
	for i := range t.results.Checks {
		t.results.Checks[i].Name = "doctor/" + t.results.Checks[i].Name
	}
	t.publish()
	t.stack.Isolation = t.results.Isolation
	return err == nil
}

// conformance reports whether the driver works well enough for a stack.
func (t *selfTest) conformance() bool {
	driverLog := filepath.Join(os.TempDir(), "driver.log")
	log, logErr := os.OpenFile(driverLog, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	group, err := scratch.NewCgroupName()
	if err := errors.Join(logErr, err); err != nil {
		return t.add("conformance", err)
	}
	defer log.Close()
	// Several cases kill the driver, which is logged as an error. So only a failure shows the log.
	pluginhost.Output = func(string) io.Writer { return log }

	name, usable := t.stack.Isolation, true
	driver := pluginhost.Find(t.conf, isolation.Contract, config.Plugin{Name: name, Settings: t.conf.Node.Drivers[name]}, "")
	if err := isolationtest.Check(isolationtest.Config{
		Plugin: driver.Path, Settings: driver.Settings, Env: driver.Env,
		Guest: t.conf.Node.GuestPath, Disk: t.conf.Node.BaseImage, TimeoutScale: t.timeoutScale, Cgroup: group,
	}, func(name string, check func() error) bool {
		_ = log.Truncate(0)
		if t.run("conformance/"+name, check) != nil {
			logged, _ := os.ReadFile(driverLog)
			_, _ = os.Stderr.Write(logged)
			usable = !slices.Contains(essentialCases, name)
		}
		return usable
	}); err != nil {
		return t.add("conformance", err)
	}
	return usable
}

func (t *selfTest) tour() bool {
	var failedStep error
	err := tour.Check(context.Background(), t.stack, func(name string, step func() error) error {
		failedStep = t.run("tour/"+name, step)
		return failedStep
	})
	if err != nil && failedStep == nil {
		t.add("tour", err)
	}
	return err == nil
}

// benchmark uses the tour's stack again, which already has the base template.
func (t *selfTest) benchmark() bool {
	if t.run("benchmark/up", t.stack.Up) != nil {
		return false
	}
	passed := true
	for _, row := range rows.Short {
		passed = t.run("benchmark/"+row.Name, func() error { return t.measure(row) }) == nil && passed
	}
	return t.run("benchmark/down", func() error { return t.stack.Down() }) == nil && passed
}

func (t *selfTest) measure(row rows.Row) error {
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(rowTime))
	defer cancel()
	b := &rig.Bench{Stack: t.stack, Ctx: ctx, Samples: samples}
	measured, err := row.Measure(b)
	if err == nil {
		t.results.Timings = append(t.results.Timings, report.Timing{Name: row.Name, Median: measured.P50, Samples: measured.Samples})
	}
	return errors.Join(err, b.CleanUp())
}
