package config

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/url"
	"os"
	"slices"
	"time"

	"github.com/docker/go-units"
	"go.yaml.in/yaml/v3"
)

// Load reads the file at path over what c holds, and checks the result.
func (c *Config) Load(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	defer file.Close()

	decoder := yaml.NewDecoder(file)
	decoder.KnownFields(true)
	if err := decoder.Decode(c); err != nil && !errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: %w", path, err)
	}
	if err := c.Check(); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// Check refuses values that no service could use.
func (c *Config) Check() error {
	var problems []error
	need := func(ok bool, problem string) {
		if !ok {
			problems = append(problems, errors.New(problem))
		}
	}
	size, tls := c.Scheduler.DefaultSize, c.Scheduler.TLS
	need(new(slog.Level).UnmarshalText([]byte(c.LogLevel)) == nil, "log_level must be debug, info, warn or error")
	need(c.LogFormat == "text" || c.LogFormat == "json", "log_format must be text or json")
	_, metricsPort, _ := net.SplitHostPort(c.Metrics.Listen)
	need(c.Metrics.Listen == "" || metricsPort != "", "metrics.listen must be HOST:PORT or unix:PATH")
	receiver, err := url.Parse(c.Tracing.Endpoint)
	need(c.Tracing.Endpoint == "" || err == nil && (receiver.Scheme == "http" || receiver.Scheme == "https") && receiver.Host != "" && receiver.User == nil,
		"tracing.endpoint must be a URL such as http://collector:4318, with any password in tracing.headers")
	need(c.Tracing.SampleRatio >= 0 && c.Tracing.SampleRatio <= 1, "tracing.sample_ratio must be from 0 to 1")
	need((tls.CertFile == "") == (tls.KeyFile == ""), "scheduler.tls needs both cert_file and key_file")
	need(slices.Contains([]string{"standalone", "sentinel", "cluster"}, c.Redis.Mode), "redis.mode must be standalone, sentinel or cluster")
	need(c.Fleet.Listen == "" || !c.Fleet.Joined(), "a host is either a control host (fleet.listen, --fleet) or a node (fleet.join, --join): run a second stack for the other")
	need(c.Fleet.CertificateLifetime >= 10*time.Second, "fleet.certificate_lifetime must be at least 10s")
	for _, address := range c.Fleet.Join {
		host, port, _ := net.SplitHostPort(address)
		need(host != "" && port != "", fmt.Sprintf("%q in fleet.join or --join must be HOST:PORT", address))
	}
	need(c.Scheduler.NodeTimeout > 0, "scheduler.node_timeout must be above zero")
	// A lease must outlast a few reports, and leave the time to freeze.
	need(c.Fleet.Listen == "" || c.Scheduler.NodeTimeout >= 10*time.Second, "scheduler.node_timeout must be at least 10s in a fleet")
	need(size.CPUs > 0 && size.Memory > 0 && size.Disk > 0, "scheduler.default_size needs cpus, memory and disk above zero")
	need(size.Memory%units.MiB == 0 && size.Disk%units.MiB == 0, "scheduler.default_size needs memory and disk in whole MiB")
	need(c.Node.ID != "", "node.id must not be empty")
	need(c.Node.PoolSize >= 0, "node.pool_size must not be negative")
	need(c.Node.MaxProcesses > 0, "node.max_processes must be above zero")
	need(c.Node.PoolGrowth >= 1, "node.pool_growth must be at least 1")
	need(c.Node.CPUOvercommit > 0, "node.cpu_overcommit must be above zero")
	need(c.Node.MemoryOvercommit > 0, "node.memory_overcommit must be above zero")
	need(c.Node.DiskOvercommit > 0, "node.disk_overcommit must be above zero")
	need(c.Node.GuestTimeout > 0, "node.guest_timeout must be above zero")
	need(c.Gateway.MaxConnections > 0, "gateway.max_connections must be above zero")
	need(c.Credentials.AuditRecords > 0, "credentials.audit_records must be above zero")
	need(c.Credentials.KeyCheckInterval >= 100*time.Millisecond, "credentials.key_check_interval must be at least 100ms")
	need(c.Credentials.RevocationTime >= c.Credentials.KeyCheckInterval+2*ClearingTime, "credentials.revocation_time must be at least 10s longer than credentials.key_check_interval")
	return errors.Join(problems...)
}

// Bytes is a size, written as a number or with a unit, such as 512MiB.
type Bytes uint64

// UnmarshalYAML implements yaml.Unmarshaler.
func (b *Bytes) UnmarshalYAML(node *yaml.Node) error {
	size, err := units.RAMInBytes(node.Value)
	if err != nil || size < 0 {
		return fmt.Errorf("line %d: %q is not a size such as 512MiB", node.Line, node.Value)
	}
	*b = Bytes(size)
	return nil
}
