//go:build deploy

package deploy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// quietAgent keeps an agent from calling anything but the others.
const quietAgent = `
name = %q
data_dir = %q
bind_addr = %q
disable_update_check = true
acl { enabled = true }
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
client {
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "raw_exec"
  }
  %s
}
server { %s }
`

const clientAgent = `
enabled = true
servers = [%q]
network_interface = %q
host_network "private" { cidr = "%s/32" }
cpu_total_compute = 8000
memory_total_mb = 16000
`

// privatePrefix begins the addresses of the host network for metrics.
const privatePrefix = "192.0.2."

var (
	nomadProgram = filepath.Join(stack.Checkout(), ".tools", "nomad")
	nomadFiles   = filepath.Join(stack.Checkout(), "deploy", "nomad")
)

// cluster is a Nomad server with access control, and clients that each have an address of their own.
type cluster struct {
	t          *testing.T
	dir, token string
	// hosts has each client's address, by its name.
	hosts map[string]string
}

func newCluster(t *testing.T, names ...string) *cluster {
	// A task's sockets need a short path. The services' users may walk this, but not the agents' own.
	dir, err := os.MkdirTemp("/var/tmp", "n")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(dir, 0o755))
	c := &cluster{t: t, dir: dir, hosts: map[string]string{}}
	t.Cleanup(c.remove)

	c.startAgent("server", hub, "", "enabled = true\nbootstrap_expect = 1")
	c.eventually(func(collect *assert.CollectT) {
		c.token, err = c.try("acl", "bootstrap", "-t", "{{.SecretID}}")
		require.NoError(collect, err)
	})
	for i, name := range names {
		link, ip, private := "nomad-"+name, fmt.Sprint("203.0.113.", i+1), fmt.Sprint(privatePrefix, i+1)
		testbed.Run(t, "sh", "-ec", `ip link add "$0" type veth peer name "$0-peer"; ip address add "$1/32" dev "$0"; ip address add "$2/32" dev "$0-peer"
			ip link set "$0" up; ip link set "$0-peer" up`, link, ip, private)
		t.Cleanup(func() { testbed.Run(t, "ip", "link", "delete", link) })
		c.hosts[name] = ip
		c.startAgent(name, ip, fmt.Sprintf(clientAgent, hub, link, private), "", "-config", filepath.Join(nomadFiles, "client.hcl"))
	}
	c.eventually(func(collect *assert.CollectT) {
		assert.Equal(collect, len(names), strings.Count(c.nomad("node", "status"), " ready"))
	})
	return c
}

func (c *cluster) startAgent(name, ip, client, server string, flags ...string) {
	require.NoError(c.t, os.Mkdir(filepath.Join(c.dir, name), 0o700))
	file := filepath.Join(c.dir, name+".hcl")
	require.NoError(c.t, os.WriteFile(file, fmt.Appendf(nil, quietAgent, name, filepath.Join(c.dir, name), ip, client, server), 0o600))
	log, err := os.Create(filepath.Join(c.dir, name+".log"))
	require.NoError(c.t, err)
	defer log.Close()
	agent := c.command(append([]string{"agent", "-config", file}, flags...)...)
	agent.Stdout, agent.Stderr = log, log
	require.NoError(c.t, agent.Start())
	c.t.Cleanup(func() {
		_ = agent.Process.Signal(syscall.SIGTERM)
		_ = agent.Wait()
	})
}

func (c *cluster) command(args ...string) *exec.Cmd {
	cmd := exec.Command(nomadProgram, args...)
	cmd.Dir = nomadFiles
	cmd.Env = []string{
		"PATH=" + filepath.Dir(nomadProgram) + ":" + os.Getenv("PATH"), "HOME=" + c.dir, "CHECKPOINT_DISABLE=1",
		"NOMAD_ADDR=http://" + hub + ":4646", "NOMAD_TOKEN=" + c.token,
	}
	return cmd
}

func (c *cluster) try(args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := c.command(args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("nomad %s: %w\n%s%s", strings.Join(args, " "), err, output, &stderr)
	}
	return strings.TrimSpace(string(output)), err
}

// nomad runs a command that must succeed.
func (c *cluster) nomad(args ...string) string {
	c.t.Helper()
	output, err := c.try(args...)
	require.NoError(c.t, err)
	return output
}

func (c *cluster) eventually(check func(*assert.CollectT)) {
	c.t.Helper()
	require.EventuallyWithT(c.t, check, stack.Scaled(3*time.Minute), time.Second)
}

type allocation struct {
	ID, JobID, TaskGroup, NodeName, ClientStatus string
	JobVersion                                   int
	DeploymentStatus                             struct{ Healthy bool }
	TaskStates                                   map[string]struct{ Restarts int }
}

// live lists a job's allocations that have not ended.
func (c *cluster) live(job string) (all []allocation) {
	require.NoError(c.t, json.Unmarshal([]byte(c.nomad("operator", "api", "/v1/job/"+job+"/allocations")), &all))
	return slices.DeleteFunc(all, func(a allocation) bool { return a.ClientStatus != "running" && a.ClientStatus != "pending" })
}

// remove clears what agents leave when they stop: the mounts of tasks' secrets, and their files.
func (c *cluster) remove() {
	if c.t.Failed() {
		agents, _ := filepath.Glob(filepath.Join(c.dir, "*.log"))
		// The same directory has named pipes, and reading one of those would block for ever.
		tasks, _ := filepath.Glob(filepath.Join(c.dir, "*", "alloc", "*", "alloc", "logs", "*.stderr.0"))
		for _, path := range slices.Concat(agents, tasks) {
			text, _ := os.ReadFile(path)
			lines := slices.Collect(strings.Lines(string(text)))
			c.t.Logf("%s\n%s", path, strings.Join(lines[max(0, len(lines)-8):], ""))
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(c.dir))
	require.NoError(c.t, err)
	for _, mount := range slices.Backward(mounts) {
		require.NoError(c.t, syscall.Unmount(mount.Mountpoint, syscall.MNT_DETACH))
	}
	assert.NoError(c.t, os.RemoveAll(c.dir))
}
