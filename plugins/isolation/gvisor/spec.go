package main

import (
	"path/filepath"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// Checkpoints refer to these paths, so they can never change.
const (
	guestMount   = "/dev/.coppice/guest"
	channelMount = "/dev/.coppice/channel"
)

// capabilities lists every capability. They apply only inside gVisor's kernel.
var capabilities = strings.Fields(`
	CAP_AUDIT_CONTROL CAP_AUDIT_READ CAP_AUDIT_WRITE CAP_BLOCK_SUSPEND CAP_BPF
	CAP_CHECKPOINT_RESTORE CAP_CHOWN CAP_DAC_OVERRIDE CAP_DAC_READ_SEARCH CAP_FOWNER
	CAP_FSETID CAP_IPC_LOCK CAP_IPC_OWNER CAP_KILL CAP_LEASE CAP_LINUX_IMMUTABLE
	CAP_MAC_ADMIN CAP_MAC_OVERRIDE CAP_MKNOD CAP_NET_ADMIN CAP_NET_BIND_SERVICE
	CAP_NET_BROADCAST CAP_NET_RAW CAP_PERFMON CAP_SETFCAP CAP_SETGID CAP_SETPCAP
	CAP_SETUID CAP_SYSLOG CAP_SYS_ADMIN CAP_SYS_BOOT CAP_SYS_CHROOT CAP_SYS_MODULE
	CAP_SYS_NICE CAP_SYS_PACCT CAP_SYS_PTRACE CAP_SYS_RAWIO CAP_SYS_RESOURCE
	CAP_SYS_TIME CAP_SYS_TTY_CONFIG CAP_WAKE_ALARM`)

func (s sandbox) spec(req *isolationv1.StartRequest, host hostFiles) *specs.Spec {
	softFiles, hardFiles := host.guestLimit(req.GetResources().GetMemoryBytes())
	channelDir, socket := filepath.Split(req.GetChannelPath())
	return &specs.Spec{
		Version:  specs.Version,
		Hostname: "coppice",
		Root:     &specs.Root{Path: s.path(rootDir)},
		Process: &specs.Process{
			Args: []string{guestMount, "--channel", "unix:" + filepath.Join(channelMount, socket)},
			// Without HOME, runsc would look it up in the image.
			Env:          []string{"HOME=/root"},
			Cwd:          "/",
			Rlimits:      []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: softFiles, Hard: hardFiles}},
			Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Effective: capabilities, Permitted: capabilities},
		},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc"},
			{Destination: "/sys", Type: "sysfs"},
			{Destination: "/dev", Type: "tmpfs", Options: []string{"mode=755"}},
			{Destination: "/dev/pts", Type: "devpts"},
			{Destination: "/dev/shm", Type: "tmpfs", Options: []string{"mode=1777", "nosuid", "nodev"}},
			{Destination: guestMount, Type: "bind", Source: s.path(guestFile), Options: []string{"ro"}},
			// Mount the directory and not the socket, so that a recreated socket is found.
			{Destination: channelMount, Type: "bind", Source: channelDir, Options: []string{"ro"}},
			// runsc puts a tmpfs over an empty /tmp unless a mount names it, and
			// skips a mount whose type it does not know.
			{Destination: "/tmp", Type: "on-disk"},
		},
		Linux: &specs.Linux{
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace},
				{Type: specs.IPCNamespace},
				{Type: specs.UTSNamespace},
				{Type: specs.MountNamespace},
				{Type: specs.NetworkNamespace, Path: req.GetNetwork().GetNamespacePath()},
			},
			// This stops root from raising its limit beyond what the host can supply.
			Sysctl: map[string]string{"fs.nr_open": strconv.FormatUint(hardFiles, 10)},
		},
	}
}
