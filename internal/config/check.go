package config

import (
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/templatename"
)

// maxPinned is the most sandboxes of one template that a node can be told to keep warm.
const maxPinned = 1000

var (
	pluginName    = regexp.MustCompile(`^[\w-]*$`)
	pluginKey     = regexp.MustCompile(`^(isolation|storage|vault)-[\w-]+$`)
	runtimeDigest = regexp.MustCompile(`^[0-9a-f]{64}$`)
	checksum      = regexp.MustCompile(`^([[:xdigit:]]{64})?$`)
)

// problems returns a message for each invalid setting.
func (c *Config) problems() (problems []string) {
	need := func(ok bool, problem string) {
		if !ok {
			problems = append(problems, problem)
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
	need(c.Usage.Interval >= 100*time.Millisecond && c.Usage.Interval <= time.Minute, "usage.interval must be from 100ms to 1m")
	need((tls.CertFile == "") == (tls.KeyFile == ""), "scheduler.tls needs both cert_file and key_file")
	need(slices.Contains([]string{"standalone", "sentinel", "cluster"}, c.Redis.Mode), "redis.mode must be standalone, sentinel or cluster")
	need(c.Fleet.Listen == "" || !c.Fleet.Joined(), "a host is either a control host (fleet.listen, --fleet) or a node (fleet.join, --join): run a second stack for the other")
	need(c.Fleet.CertificateLifetime >= 10*time.Second, "fleet.certificate_lifetime must be at least 10s")
	for _, address := range c.Fleet.Join {
		host, port, _ := net.SplitHostPort(address)
		need(host != "" && port != "", fmt.Sprintf("%q in fleet.join or --join must be HOST:PORT", address))
	}
	need(c.Scheduler.NodeTimeout > 0, "scheduler.node_timeout must be above zero")
	// A node's lease must span several reports and leave time to freeze its sandboxes.
	need(c.Fleet.Listen == "" || c.Scheduler.NodeTimeout >= 10*time.Second, "scheduler.node_timeout must be at least 10s in a fleet")
	need(size.CPUs > 0 && size.Memory > 0 && size.Disk > 0, "scheduler.default_size needs cpus, memory and disk above zero")
	need(size.Memory%units.MiB == 0 && size.Disk%units.MiB == 0, "scheduler.default_size needs memory and disk in whole MiB")
	need(slices.Contains([]string{"", arch.AMD64, arch.ARM64}, c.Scheduler.DefaultArchitecture), "scheduler.default_architecture must be amd64 or arm64")
	for pin, count := range c.Scheduler.WarmTemplates {
		org, name, _ := strings.Cut(pin, "/")
		need(org != "" && templatename.Check(name) == nil,
			fmt.Sprintf("%q in scheduler.warm_templates must be ORGANISATION/NAME, such as default/app; for base, set node.pool_size", pin))
		need(count >= 1 && count <= maxPinned, fmt.Sprintf("the count of %q in scheduler.warm_templates must be from 1 to %d", pin, maxPinned))
	}
	need(c.Node.ID != "", "node.id must not be empty")
	need(c.Node.PoolSize >= 0, "node.pool_size must not be negative")
	need(c.Node.MaxProcesses > 0, "node.max_processes must be above zero")
	need(c.Node.PoolGrowth >= 1, "node.pool_growth must be at least 1")
	need(c.Node.CPUOvercommit > 0, "node.cpu_overcommit must be above zero")
	need(c.Node.MemoryOvercommit > 0, "node.memory_overcommit must be above zero")
	need(c.Node.DiskOvercommit > 0, "node.disk_overcommit must be above zero")
	for setting, digests := range map[string][]string{"node.runtimes.trusted": c.Node.Runtimes.Trusted, "node.runtimes.banned": c.Node.Runtimes.Banned} {
		for _, digest := range digests {
			need(runtimeDigest.MatchString(digest), fmt.Sprintf("%q in %s must be a whole digest: 64 lower-case hexadecimal digits", digest, setting))
		}
	}
	need(c.Node.GuestTimeout > 0, "node.guest_timeout must be above zero")
	need(c.Gateway.MaxConnections > 0, "gateway.max_connections must be above zero")
	need(c.Credentials.AuditRecords >= 100, "credentials.audit_records must be at least 100")
	need(c.Credentials.AuditArchiveAfter >= 100*time.Millisecond, "credentials.audit_archive_after must be at least 100ms")
	need(c.Credentials.KeyCheckInterval >= 100*time.Millisecond, "credentials.key_check_interval must be at least 100ms")
	need(c.Credentials.RevocationTime >= c.Credentials.KeyCheckInterval+2*RevocationCleanupTime, "credentials.revocation_time must be at least 10s longer than credentials.key_check_interval")
	for setting, address := range map[string]string{
		"scheduler.listen": c.Scheduler.Listen, "edge.listen": c.Edge.Listen, "fleet.listen": c.Fleet.Listen,
		"fleet.node_listen": c.Fleet.NodeListen, "fleet.node_address": c.Fleet.NodeAddress, "gateway.resolver": c.Gateway.Resolver,
	} {
		_, _, err := net.SplitHostPort(address)
		need(address == "" || err == nil, fmt.Sprintf("%s must be HOST:PORT, and not %q", setting, address))
	}
	need((c.Edge.TLS.CertFile == "") == (c.Edge.TLS.KeyFile == ""), "edge.tls needs both cert_file and key_file")
	ticks, idle := c.Scheduler.DefaultSnapshots, c.Scheduler.DefaultIdle
	for setting, period := range map[string]time.Duration{
		"snapshots.disk_interval": ticks.DiskInterval, "snapshots.full_interval": ticks.FullInterval, "snapshots.upload_interval": ticks.UploadInterval,
		"idle.pause_after": idle.PauseAfter, "idle.suspend_after": idle.SuspendAfter,
	} {
		need(period == 0 || period >= time.Second, "scheduler.default_"+setting+" must be at least 1s, or 0s for never")
	}
	need(ticks.PauseBudget > 0 && ticks.PauseBudget <= 1, "scheduler.default_snapshots.pause_budget must be above 0 and at most 1")
	for _, entry := range c.Gateway.Resolve {
		from, to, _ := strings.Cut(entry, "=")
		_, err := netip.ParseAddrPort(to)
		need(err == nil && strings.Contains(from, ":"), fmt.Sprintf("%q in gateway.resolve or --egress-resolve is not NAME:PORT=IP:PORT", entry))
	}
	for _, network := range c.Gateway.AllowNetworks {
		_, err := netip.ParsePrefix(network)
		if !strings.Contains(network, "/") {
			_, err = netip.ParseAddr(network)
		}
		need(err == nil, fmt.Sprintf("%q in gateway.allow_networks must be a CIDR, such as 10.0.0.0/8", network))
	}
	for setting, name := range map[string]string{
		"node.isolation": c.Node.Isolation, "snapshotter.storage.name": c.Snapshotter.Storage.Name, "credentials.vault.name": c.Credentials.Vault.Name,
		"snapshotter.previous_storage.name": c.Snapshotter.PreviousStorage.Name, "credentials.previous_vault.name": c.Credentials.PreviousVault.Name,
	} {
		need(pluginName.MatchString(name), setting+" must be a plugin's name, and not its path")
	}
	for key, launch := range c.Plugins {
		need(pluginKey.MatchString(key), "plugins."+key+" must be named by kind and name, as storage-s3 is")
		need(checksum.MatchString(launch.SHA256), "plugins."+key+".sha256 must be 64 hexadecimal digits, as sha256sum prints them")
	}
	slices.Sort(problems)
	return problems
}
