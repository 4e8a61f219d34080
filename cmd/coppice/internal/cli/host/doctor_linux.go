package host

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/cmd/coppice/internal/health"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that this machine can run Coppice, and with which isolation",
	}
	opts := addStackFlags(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	selfTest := cmd.Flags().Bool("self-test", false, "run the conformance checks and a short benchmark on a throwaway stack, and print a report")
	cmd.Flags().Float64("timeout-scale", 10, "with --self-test, multiply every timeout by this `factor`")
	return stackCommand(cmd, func(ctx context.Context, s *stack.Stack) error {
		if *selfTest {
			return execSelfTest(cmd, s)
		}
		if cmd.Flags().Changed("timeout-scale") {
			return errors.New("--timeout-scale needs --self-test")
		}
		return doctor(ctx, s, *opts, *asJSON)
	})
}

// describeTimeout is long enough for a driver that boots a test VM.
const describeTimeout = time.Minute

var boundaries = map[string]string{
	"firecracker": "Each sandbox is a virtual machine with a kernel of its own, behind KVM.",
	"gvisor": "Each sandbox runs on gVisor, a kernel in user space, which itself makes a filtered set of calls to this " +
		"machine's kernel. That is stronger than a container and weaker than a virtual machine: no hardware boundary " +
		"stands between a guest and the host.",
}

// diagnosis is what `doctor --json` prints.
type diagnosis struct {
	OK              bool      `json:"ok"`
	Checks          []finding `json:"checks"`
	Warnings        []string  `json:"warnings"`
	Isolation       string    `json:"isolation"`
	IsolationReason string    `json:"isolation_reason"`
	RuntimeVersion  string    `json:"runtime_version"`
	Boundary        string    `json:"boundary"`
}

type finding struct {
	Name   string `json:"name"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
}

func (d *diagnosis) add(name, detail string, err error) {
	if err != nil {
		d.OK, detail = false, err.Error()
	}
	d.Checks = append(d.Checks, finding{Name: name, OK: err == nil, Detail: detail})
}

func doctor(ctx context.Context, s *stack.Stack, opts hostsetup.Options, asJSON bool) error {
	conf, err := opts.Settings()
	if err != nil {
		return err
	}
	result := diagnosis{OK: true, Warnings: []string{}}
	if s.Running() && opts.ConfigFile == "" && opts.Isolation == "" {
		if conf, err = s.Config(); err != nil {
			return err
		}
	}
	for _, c := range hostsetup.Checks(s, conf) {
		detail, err := c.Run()
		result.add(c.Name, detail, err)
	}
	if !conf.Fleet.Joined() && !s.Runs(conf, stack.Redis) {
		risks, err := health.RedisRisks(ctx, s, conf)
		result.add("redis", "it answers", err)
		result.Warnings = append(result.Warnings, risks...)
	}
	if s.Running() {
		detail, err := checkRunningStorage(ctx, s)
		result.add("storage", detail, err)
	}
	if s.Runs(conf, stack.Node) {
		if s.Running() {
			detail, err := health.CheckNode(ctx, s)
			result.add("node", detail, err)
		}
		noDriver := result.chooseDriver(ctx, conf)
		result.Boundary = boundaries[result.Isolation]
		result.add("isolation", result.Isolation+". "+result.IsolationReason, noDriver)
	}

	if asJSON {
		encoder := json.NewEncoder(os.Stdout)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(result)
	} else {
		err = result.print()
	}
	if err == nil && !result.OK {
		return errors.New("`coppice up` would fail here: see the failed checks")
	}
	return err
}

func (d *diagnosis) print() error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, c := range d.Checks {
		verdict := "ok"
		if !c.OK {
			verdict = "FAILED"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", verdict, c.Name, c.Detail)
	}
	for _, warning := range d.Warnings {
		fmt.Fprintf(table, "WARNING\tredis\t%s\n", warning)
	}
	if d.Boundary != "" {
		fmt.Fprintf(table, "\n%s\n", d.Boundary)
	}
	return table.Flush()
}

// checkRunningStorage uses the settings that the stack was started with, not those given to
// doctor.
func checkRunningStorage(ctx context.Context, s *stack.Stack) (string, error) {
	conf, err := s.Config()
	if err != nil {
		return "", err
	}
	if stack.Exists(s.RestoreMarker()) {
		return "", errors.New("a restore from a backup has not finished, so the storage may still be another control plane's: run it again")
	}
	return health.CheckStorage(ctx, s, conf)
}

// chooseDriver picks a driver as the node does: the first that is healthy.
func (d *diagnosis) chooseDriver(ctx context.Context, conf config.Config) error {
	candidates := config.AutoDrivers
	if conf.Node.Isolation != "auto" {
		candidates = []string{conf.Node.Isolation}
	}
	var reasons []string
	for _, name := range candidates {
		described, err := describe(ctx, conf, name)
		if described.GetHealth() == isolationv1.Health_HEALTH_HEALTHY {
			d.Isolation, d.RuntimeVersion = name, described.GetRuntime().GetVersion()
			d.IsolationReason = strings.Join(append(reasons, described.GetReason()), "; ")
			return nil
		}
		why := described.GetReason()
		if err != nil {
			why = status.Convert(err).Message()
		}
		reasons = append(reasons, name+": "+strings.TrimSuffix(why, "."))
	}
	return fmt.Errorf("no isolation driver works here: %s", strings.Join(reasons, "; "))
}

func describe(ctx context.Context, conf config.Config, name string) (*isolationv1.DescribeResponse, error) {
	path := pluginhost.Path(conf.PluginDir, isolation.Contract, name)
	if !stack.Exists(path) {
		return nil, errors.New("not installed")
	}
	scratch, err := os.MkdirTemp("", "coppice-doctor")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(scratch)
	driver, err := pluginhost.Start(pluginhost.Find(conf, isolation.Contract, config.Plugin{Name: name, Settings: conf.Node.Drivers[name]}, scratch))
	if err != nil {
		return nil, err
	}
	defer driver.Close()
	// A host that needs a long guest timeout is also slow to boot a test VM.
	ctx, cancel := context.WithTimeout(ctx, max(describeTimeout, 4*conf.Node.GuestTimeout))
	defer cancel()
	return isolationv1.NewIsolationServiceClient(driver).Describe(ctx, &isolationv1.DescribeRequest{})
}
