package stack

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// describeTime allows for a driver that boots a probe.
const describeTime = time.Minute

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

func (s *stack) doctor(ctx context.Context, flags options, asJSON bool) error {
	conf, err := flags.settings()
	if err != nil {
		return err
	}
	result := diagnosis{OK: true, Warnings: []string{}}
	if s.running() && flags.configFile == "" && flags.isolation == "" {
		if conf, err = s.effective(); err != nil {
			return err
		}
	}
	for _, check := range s.checks(conf) {
		detail, err := check.run()
		result.add(check.name, detail, err)
	}
	if !conf.Fleet.Joined() && !s.runs(conf, redis) {
		risks, err := s.redisRisks(ctx, conf)
		result.add("redis", "it answers", err)
		result.Warnings = append(result.Warnings, risks...)
	}
	if s.running() {
		detail, err := s.checkRunningStorage(ctx)
		result.add("storage", detail, err)
	}
	if s.runs(conf, node) {
		if s.running() {
			detail, err := s.checkNode(ctx)
			result.add("node", detail, err)
		}
		var noDriver error
		result.Isolation, result.IsolationReason, noDriver = chooseDriver(ctx, conf)
		result.Boundary = boundaries[result.Isolation]
		result.add("isolation", result.Isolation+". "+result.IsolationReason, noDriver)
	}

	if asJSON {
		encoder := json.NewEncoder(s.stdout)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(result)
	} else {
		err = s.show(result)
	}
	if err == nil && !result.OK {
		return errors.New("`coppice up` would fail here: see the failed checks")
	}
	return err
}

func (s *stack) show(result diagnosis) error {
	table := tabwriter.NewWriter(s.stdout, 0, 0, 2, ' ', 0)
	for _, check := range result.Checks {
		verdict := "ok"
		if !check.OK {
			verdict = "FAILED"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", verdict, check.Name, check.Detail)
	}
	for _, warning := range result.Warnings {
		fmt.Fprintf(table, "WARNING\tredis\t%s\n", warning)
	}
	if result.Boundary != "" {
		fmt.Fprintf(table, "\n%s\n", result.Boundary)
	}
	return table.Flush()
}

// checkRunningStorage goes by the settings that the stack was started with, whatever doctor was given.
func (s *stack) checkRunningStorage(ctx context.Context) (string, error) {
	conf, err := s.effective()
	if err != nil {
		return "", err
	}
	if exists(s.restoringMark()) {
		return "", errors.New("a restore from a backup has not finished, so the storage may still be another control plane's: run it again")
	}
	return s.checkStorage(ctx, conf)
}

func (s *stack) checkNode(ctx context.Context) (string, error) {
	look, done, err := s.watchNode()
	if err != nil {
		return "", err
	}
	defer func() { _ = done() }()
	found, err := look(ctx, time.Time{})
	if err != nil {
		return "", fmt.Errorf("%w; the logs are in %s", err, s.data("log"))
	}
	return fmt.Sprintf("ready on %s, with %d sandboxes in use and %d warm", found.GetIsolation(), found.GetSandboxes(), found.GetWarmSandboxes()),
		isReady(found)
}

// chooseDriver picks a driver as the node does: the first that is healthy.
func chooseDriver(ctx context.Context, conf config.Config) (name, reason string, err error) {
	candidates := config.AutoDrivers
	if conf.Node.Isolation != "auto" {
		candidates = []string{conf.Node.Isolation}
	}
	var reasons []string
	for _, name := range candidates {
		described, err := describe(ctx, conf, name)
		if described.GetHealth() == isolationv1.Health_HEALTH_HEALTHY {
			return name, strings.Join(append(reasons, described.GetReason()), "; "), nil
		}
		why := described.GetReason()
		if err != nil {
			why = status.Convert(err).Message()
		}
		reasons = append(reasons, name+": "+strings.TrimSuffix(why, "."))
	}
	return "", "", fmt.Errorf("no isolation driver works here: %s", strings.Join(reasons, "; "))
}

func describe(ctx context.Context, conf config.Config, name string) (*isolationv1.DescribeResponse, error) {
	path := pluginhost.Path(conf.PluginDir, isolation.Contract, name)
	if !exists(path) {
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
	ctx, cancel := context.WithTimeout(ctx, describeTime)
	defer cancel()
	return isolationv1.NewIsolationServiceClient(driver).Describe(ctx, &isolationv1.DescribeRequest{})
}
