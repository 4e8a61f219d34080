// Package config is the one configuration format of all services: a YAML file
// with a section for each. An address is HOST:PORT or unix:PATH.
package config

import (
	"cmp"
	"os"
	"path/filepath"
	"time"

	"github.com/docker/go-units"
)

// Config is the whole file.
type Config struct {
	// LogLevel is debug, info, warn or error.
	LogLevel string `yaml:"log_level"`
	// LogFormat is text or json.
	LogFormat string `yaml:"log_format"`
	// Plugins holds launch options for plugins, by KIND-NAME.
	Plugins map[string]Launch `yaml:"plugins"`
	// PluginDir holds plugins, named coppice-KIND-NAME. A plugin that is not there is looked for
	// next to the running program.
	PluginDir   string      `yaml:"plugin_dir"`
	Redis       Redis       `yaml:"redis"`
	Fleet       Fleet       `yaml:"fleet"`
	Scheduler   Scheduler   `yaml:"scheduler"`
	Node        Node        `yaml:"node"`
	Snapshotter Snapshotter `yaml:"snapshotter"`
	Credentials Credentials `yaml:"credentials"`
	Gateway     Gateway     `yaml:"gateway"`
	Edge        Edge        `yaml:"edge"`
	Metrics     Metrics     `yaml:"metrics"`
	Tracing     Tracing     `yaml:"tracing"`
	Usage       Usage       `yaml:"usage"`
}

// Metrics configures what Prometheus scrapes.
type Metrics struct {
	// Listen is where a service serves GET /metrics, without authentication. Under `coppice up`,
	// one address serves all of the host's services. Empty turns metrics off.
	Listen string `yaml:"listen"`
}

// Usage configures usage metering.
type Usage struct {
	// Interval is how often running sandboxes and stored bytes are counted.
	Interval time.Duration `yaml:"interval"`
}

// Tracing configures OpenTelemetry's traces.
type Tracing struct {
	// Endpoint is the URL of a receiver of OTLP over HTTP. Empty turns tracing off.
	Endpoint string `yaml:"endpoint"`
	// Headers are sent to the receiver with each request.
	Headers map[string]string `yaml:"headers"`
	// SampleRatio is the share of requests that are traced.
	SampleRatio float64 `yaml:"sample_ratio"`
}

// Redis locates the shared database.
type Redis struct {
	// URL is redis://, rediss:// or unix://.
	URL string `yaml:"url"`
	// Mode is standalone, sentinel or cluster.
	Mode string `yaml:"mode"`
}

// Fleet configures a deployment of several hosts, which talk over mutual TLS.
type Fleet struct {
	// Listen is where a control host's scheduler serves nodes.
	Listen string `yaml:"listen"`
	// Join lists the control hosts' Listen addresses, as seen from a node.
	Join []string `yaml:"join"`
	// NodeListen is where a node serves schedulers. If it has no host part, schedulers use the
	// address that the node's reports come from.
	NodeListen string `yaml:"node_listen"`
	// NodeAddress is the address that schedulers dial, if it differs from NodeListen.
	NodeAddress string `yaml:"node_address"`
	// IdentityFile holds a service's key and certificate, and is rewritten at each renewal.
	IdentityFile string `yaml:"identity_file"`
	// CertificateLifetime is the validity of the certificates that a scheduler issues.
	CertificateLifetime time.Duration `yaml:"certificate_lifetime"`
}

// Joined reports whether this host is a node of a control plane that runs on other hosts.
func (f Fleet) Joined() bool { return len(f.Join) > 0 }

// Scheduler configures the control plane.
type Scheduler struct {
	// Listen is the public API's address. Off loopback it needs TLS.
	Listen string `yaml:"listen"`
	TLS    TLS    `yaml:"tls"`
	// FleetListen is where the node on the same host reports, and where a backup has the audit logs
	// archived.
	FleetListen string `yaml:"fleet_listen"`
	// ApprovalListen is where the gateway on the same host calls the scheduler: for approvals, notes and
	// audit records.
	ApprovalListen string `yaml:"approval_listen"`
	// BootstrapKeyFile holds an admin's key for the organisation "default".
	BootstrapKeyFile string `yaml:"bootstrap_key_file"`
	// PlatformKeyFile holds the key of the edge, and of `coppice down`.
	PlatformKeyFile string `yaml:"platform_key_file"`
	// NodeTimeout is how long a node may be silent before it counts as lost.
	NodeTimeout time.Duration `yaml:"node_timeout"`
	// DefaultSize applies when a create gives no size. The warm pool's sandboxes have this size.
	DefaultSize Size `yaml:"default_size"`
	// DefaultArchitecture is that of the template "base" in a fleet. If it is empty, the first node decides.
	DefaultArchitecture string `yaml:"default_architecture"`
	// DefaultSnapshots and DefaultIdle apply when a create does not set them.
	DefaultSnapshots Snapshots `yaml:"default_snapshots"`
	DefaultIdle      Idle      `yaml:"default_idle"`
	// WarmTemplates says how many sandboxes of a template always wait for a create, by ORGANISATION/NAME.
	WarmTemplates map[string]int `yaml:"warm_templates"`
	// AuditCommandLines writes commands' arguments to the audit log, including any secrets in them.
	AuditCommandLines bool `yaml:"audit_command_lines"`
}

// Snapshots schedules a running session's automatic snapshots. A zero interval turns that kind off.
type Snapshots struct {
	DiskInterval time.Duration `yaml:"disk_interval"`
	FullInterval time.Duration `yaml:"full_interval"`
	// UploadInterval is how long a session's changes may exist only on its node.
	UploadInterval time.Duration `yaml:"upload_interval"`
	// PauseBudget is the share of its time that full snapshots may pause a session.
	PauseBudget float64 `yaml:"pause_budget"`
}

// Idle sets how long after its last activity a session is paused or suspended. Zero means never.
type Idle struct {
	PauseAfter   time.Duration `yaml:"pause_after"`
	SuspendAfter time.Duration `yaml:"suspend_after"`
}

// TLS names a server's PEM files.
type TLS struct {
	CertFile string `yaml:"cert_file"`
	KeyFile  string `yaml:"key_file"`
}

// Size is a sandbox's size.
type Size struct {
	CPUs   uint32 `yaml:"cpus"`
	Memory Bytes  `yaml:"memory"`
	Disk   Bytes  `yaml:"disk"`
}

// Node configures the service that runs sandboxes.
type Node struct {
	// ID must stay the same across restarts.
	ID     string `yaml:"id"`
	Listen string `yaml:"listen"`
	// VolumeDir is a directory on btrfs for templates, disks and snapshots. The
	// snapshotter must see it at the same path, and run in the node's group.
	VolumeDir string `yaml:"volume_dir"`
	// RunDir holds sandboxes' sockets and network namespaces. It must be short,
	// since a socket's path is limited to 107 bytes.
	RunDir string `yaml:"run_dir"`
	// Cgroup names the control group, under each hierarchy's root, that holds the
	// sandboxes. Nodes that share a host need different ones.
	Cgroup string `yaml:"cgroup"`
	// GuestPath is the guest daemon's binary.
	GuestPath string `yaml:"guest_path"`
	// BaseImage is an ext4 image to offer as the template "base".
	BaseImage string `yaml:"base_image"`
	// Isolation is a driver's name, or auto.
	Isolation string `yaml:"isolation"`
	// Drivers holds each isolation driver's settings, by name.
	Drivers  map[string]Settings `yaml:"drivers"`
	Runtimes Runtimes            `yaml:"runtimes"`
	// PoolSize is how many sandboxes of the default size wait for a create.
	PoolSize int `yaml:"pool_size"`
	// PoolGrowth is the factor by which the pool may exceed PoolSize under demand.
	PoolGrowth int `yaml:"pool_growth"`
	// PoolMemory limits what the sandboxes beyond PoolSize take. Zero is a tenth of the host's memory.
	PoolMemory Bytes `yaml:"pool_memory"`
	// MaxProcesses limits the processes and threads of one sandbox.
	MaxProcesses uint32 `yaml:"max_processes"`
	// The overcommit ratios limit what sandboxes may be allocated, as multiples of the host's
	// capacity.
	CPUOvercommit    float64 `yaml:"cpu_overcommit"`
	MemoryOvercommit float64 `yaml:"memory_overcommit"`
	DiskOvercommit   float64 `yaml:"disk_overcommit"`
	// MinFreeDisk is the free space below which new sandboxes and full snapshots are refused, so
	// that running sandboxes can still write.
	MinFreeDisk Bytes `yaml:"min_free_disk"`
	// GuestTimeout is how long a guest daemon may take to connect or answer.
	GuestTimeout time.Duration `yaml:"guest_timeout"`
}

// AutoDrivers are the drivers that the isolation "auto" tries, strongest first.
var AutoDrivers = []string{"firecracker", "gvisor"}

// Runtimes says which builds of gVisor or Firecracker a node runs, by digest. Builds that were ever
// installed on the node are trusted without being listed.
type Runtimes struct {
	// Trusted builds may be run, as root, when a snapshot contains them.
	Trusted []string `yaml:"trusted"`
	// TrustAll trusts every build, so any node in the fleet can make this one run a program as
	// root.
	TrustAll bool `yaml:"trust_all"`
	// Banned builds never start a sandbox, even if trusted.
	Banned []string `yaml:"banned"`
}

// Snapshotter configures the service that stores snapshots.
type Snapshotter struct {
	Listen   string `yaml:"listen"`
	StateDir string `yaml:"state_dir"`
	Storage  Plugin `yaml:"storage"`
	// PreviousStorage serves the objects that `coppice storage migrate` has not moved yet.
	PreviousStorage Plugin `yaml:"previous_storage"`
}

// RevocationCleanupTime is the last part of Credentials.RevocationTime, reserved for removing an
// organisation's data from the nodes.
const RevocationCleanupTime = 5 * time.Second

// Credentials configures the service that holds secrets and keys.
type Credentials struct {
	Listen string `yaml:"listen"`
	// SchedulerListen is the address of the calls that only the scheduler may make.
	SchedulerListen string `yaml:"scheduler_listen"`
	StateDir        string `yaml:"state_dir"`
	Vault           Plugin `yaml:"vault"`
	// PreviousVault serves the entries that `coppice vault migrate` has not moved yet.
	PreviousVault Plugin `yaml:"previous_vault"`
	// KeyCheckInterval is how often each customer-managed key is checked for revocation.
	KeyCheckInterval time.Duration `yaml:"key_check_interval"`
	// RevocationTime is the time from the revocation of a customer-managed key until the nodes hold
	// none of the organisation's data.
	RevocationTime time.Duration `yaml:"revocation_time"`
	// AuditRecords limits how many of an organisation's audit records wait in Redis to be archived.
	AuditRecords uint32 `yaml:"audit_records"`
	// AuditArchiveAfter is how long records are batched in Redis before they are archived.
	AuditArchiveAfter time.Duration `yaml:"audit_archive_after"`
}

// SchedulerAddress is where the scheduler calls the credentials service.
func (c Credentials) SchedulerAddress() string { return cmp.Or(c.SchedulerListen, c.Listen) }

// Gateway configures the service that all egress goes through.
type Gateway struct {
	Listen string `yaml:"listen"`
	// WireListen is where the node hands over sandboxes' sockets.
	WireListen string `yaml:"wire_listen"`
	// Resolve sends a name and port to a fixed address, which may be a private
	// one. Each entry is NAME:PORT=IP:PORT.
	Resolve []string `yaml:"resolve"`
	// CAFiles hold PEM roots to trust for upstream hosts, beside the system's.
	CAFiles []string `yaml:"ca_files"`
	// AllowNetworks are CIDRs that may be dialled although they are not public.
	AllowNetworks []string `yaml:"allow_networks"`
	// Resolver is the DNS server, as IP:PORT, that is asked for allowed names. The
	// default is the system's.
	Resolver string `yaml:"resolver"`
	// MaxConnections limits a session's open connections, and its requests in flight.
	MaxConnections int `yaml:"max_connections"`
	// MaxBandwidth limits a session's bytes a second, both ways together. Zero is
	// no limit.
	MaxBandwidth Bytes `yaml:"max_bandwidth"`
}

// Edge configures the HTTP service: ports, E2B's API and MCP.
type Edge struct {
	Listen string `yaml:"listen"`
	TLS    TLS    `yaml:"tls"`
	// BehindTLS says that a proxy in front of the edge terminates TLS.
	BehindTLS bool `yaml:"behind_tls"`
	// Domain follows PORT-ID in a port's host name. It includes the edge's port unless that is the
	// scheme's default.
	Domain   string `yaml:"domain"`
	StateDir string `yaml:"state_dir"`
	// APIAddress, APIKeyFile and APICAFile configure the edge's client of the public API.
	APIAddress string `yaml:"api_address"`
	APIKeyFile string `yaml:"api_key_file"`
	APICAFile  string `yaml:"api_ca_file"`
}

// Scheme returns the scheme of the edge's URLs.
func (e Edge) Scheme() string {
	if e.TLS.CertFile != "" || e.BehindTLS {
		return "https"
	}
	return "http"
}

// Plugin picks a plugin by name.
type Plugin struct {
	Name     string   `yaml:"name"`
	Settings Settings `yaml:"settings"`
}

// Launch holds the options for starting a plugin.
type Launch struct {
	// SHA256, if set, is the checksum that the plugin's binary must have at every start.
	SHA256 string `yaml:"sha256"`
	// Env is the plugin's environment, in addition to PATH and TMPDIR.
	Env map[string]string `yaml:"env"`
}

// Settings are specific to a plugin, which validates them.
type Settings map[string]any

// Default returns the default settings.
func Default() Config {
	// Coppice's binaries are installed in one directory. If it cannot be found, the error about a
	// missing plugin names the path that was tried.
	self, _ := os.Executable()
	bin := filepath.Dir(self)
	return Config{
		LogLevel:  "info",
		LogFormat: "text",
		Tracing:   Tracing{SampleRatio: 1},
		Usage:     Usage{Interval: 10 * time.Second},
		PluginDir: bin,
		Redis:     Redis{Mode: "standalone"},
		Fleet:     Fleet{NodeListen: ":7422", CertificateLifetime: 30 * 24 * time.Hour},
		Scheduler: Scheduler{
			Listen:           "127.0.0.1:7420",
			NodeTimeout:      time.Minute,
			DefaultSize:      Size{CPUs: 2, Memory: 512 * units.MiB, Disk: 10 * units.GiB},
			DefaultSnapshots: Snapshots{DiskInterval: 10 * time.Second, FullInterval: time.Minute, UploadInterval: 5 * time.Minute, PauseBudget: 0.02},
			DefaultIdle:      Idle{PauseAfter: 5 * time.Minute, SuspendAfter: time.Hour},
		},
		Node: Node{
			ID:               "local",
			Cgroup:           "coppice",
			GuestPath:        filepath.Join(bin, "coppice-guest"),
			Isolation:        "auto",
			PoolSize:         4,
			MaxProcesses:     1024,
			PoolGrowth:       16,
			CPUOvercommit:    64,
			MemoryOvercommit: 4,
			DiskOvercommit:   100,
			MinFreeDisk:      units.GiB,
			GuestTimeout:     15 * time.Second,
		},
		Snapshotter: Snapshotter{Storage: Plugin{Name: "local"}},
		Gateway:     Gateway{MaxConnections: 1024, MaxBandwidth: units.GiB},
		Credentials: Credentials{Vault: Plugin{Name: "local"}, KeyCheckInterval: 15 * time.Second, RevocationTime: 5 * time.Minute, AuditRecords: 500_000, AuditArchiveAfter: 15 * time.Minute},
	}
}
