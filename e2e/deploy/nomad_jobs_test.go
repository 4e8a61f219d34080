//go:build deploy

package deploy

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/internal/testbed/minio"
)

const controlJob, nodeJob = "coppice", "coppice-node"

// nomadServices are the tasks of each group that are services.
var nomadServices = map[string][]string{
	"control": {"credentials", "snapshotter", "scheduler"}, "edge": {"edge"}, "node": {"snapshotter", "gateway", "node"},
}

// nomadJobs is both jobs on two clients, set up as docs/nomad.md says.
type nomadJobs struct {
	*cluster
	user   *stack.Stack
	world  *externalServers
	store  *minio.Server
	apiKey string
	// settings is each job's variable of that name.
	settings map[string]map[string]string
}

func newNomadJobs(t *testing.T) *nomadJobs {
	store, err := minio.Start()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	bucket, err := store.NewBucket()
	require.NoError(t, err)
	redis, vault, world := testbed.StartRedis(t), testbed.Vault(t), newExternalServers(t)
	j := &nomadJobs{cluster: newCluster(t, "a", "b"), world: world, store: store, settings: map[string]map[string]string{
		controlJob: {"scheduler.default_size": "{cpus: 1, memory: 256MiB, disk: 2GiB}"},
		nodeJob:    {"node.id": "${node.unique.name}", "node.isolation": stack.Isolation(), "node.pool_size": "1"},
	}}
	t.Cleanup(j.clear)

	makeKeys := j.command()
	makeKeys.Path, makeKeys.Dir = filepath.Join(nomadFiles, "make-keys"), j.dir
	makeKeys.Env = append(makeKeys.Env, "COPPICE="+stack.Bin("coppice"))
	output, err := makeKeys.CombinedOutput()
	require.NoError(t, err, "%s", output)
	key, err := os.ReadFile(filepath.Join(j.dir, "api.key"))
	require.NoError(t, err)
	j.apiKey = strings.TrimSpace(string(key))

	type section = map[string]any
	snapshotter := section{"storage": section{"name": "s3", "settings": bucket}}
	j.nomad("var", "put", "nomad/jobs/coppice/control/host", "config=@"+j.write("control.yaml", section{
		"redis": section{"url": redis.Settings().URL}, "snapshotter": snapshotter, "credentials": section{"vault": section{"settings": vault}},
		"gateway": world.gateway(),
	}))
	j.nomad("var", "put", "nomad/jobs/coppice-node/node/host", "config=@"+j.write("node.yaml", section{"snapshotter": snapshotter, "gateway": world.gateway()}))
	j.nomad("acl", "policy", "apply", "-namespace", "default", "-job", nodeJob, "-task", "host", "-group", "node", nodeJob, "node-policy.hcl")

	j.run(controlJob)
	j.awaitDeployment(controlJob)
	j.user = newUser(t, fmt.Sprintf("COPPICE_ADDR=%s:7420,%s:7420\nCOPPICE_API_KEY=%s\nCOPPICE_CA_FILE=%s/ca.pem\n", j.hosts["a"], j.hosts["b"], j.apiKey, j.dir))
	j.nomad("var", "put", "nomad/jobs/coppice-node", "join_token="+j.coppice("node", "token"))
	j.run(nodeJob)
	j.awaitDeployment(nodeJob)
	return j
}

// write writes JSON, which is YAML too.
func (j *nomadJobs) write(name string, value any) string {
	text, err := json.Marshal(value)
	require.NoError(j.t, err)
	require.NoError(j.t, os.WriteFile(filepath.Join(j.dir, name), text, 0o600))
	return filepath.Join(j.dir, name)
}

func (j *nomadJobs) coppice(args ...string) string {
	j.t.Helper()
	return must(j.t, j.user, args...)
}

// run submits a job. Nomad picks the ports between hosts, so each update moves them.
func (j *nomadJobs) run(job string) {
	variables := map[string]any{"programs": stack.Bin(""), "settings": j.settings[job], "metrics_network": "private"}
	if job == controlJob {
		variables["data_dir"], variables["edge_domain"] = filepath.Join(j.dir, "control"), "sandboxes.test"
		variables["ports"] = map[string]int{"api": 7420, "fleet": 0, "edge": 7423}
	} else {
		variables["data_dir"], variables["volume_size"], variables["port"] = j.nodeDir("${node.unique.name}"), "8GiB", 0
	}
	j.nomad("job", "run", "-detach", "-var-file", j.write("variables.json", variables), job+".nomad.hcl")
}

// deployed reports whether every host has a job's newest version, and is healthy. It does
// not ask for the deployment, since the revert of a system job has none.
func (j *nomadJobs) deployed(job string) bool {
	var current struct {
		Version    int
		TaskGroups []any
	}
	require.NoError(j.t, json.Unmarshal([]byte(j.nomad("operator", "api", "/v1/job/"+job)), &current))
	live := j.live(job)
	return len(live) == len(j.hosts)*len(current.TaskGroups) &&
		!slices.ContainsFunc(live, func(a allocation) bool { return a.JobVersion != current.Version || !a.DeploymentStatus.Healthy })
}

func (j *nomadJobs) awaitDeployment(job string) {
	j.t.Helper()
	j.eventually(func(c *assert.CollectT) { assert.True(c, j.deployed(job), job) })
}

func (j *nomadJobs) nodeDir(name string) string { return filepath.Join(j.dir, "node-"+name) }

// host shows what a data directory has on this machine, also once it has been released.
func (j *nomadJobs) host(dataDir string) *stack.Stack {
	sum := sha256.Sum256([]byte(dataDir))
	s := &stack.Stack{Options: stack.Options{Program: stack.Bin("coppice")}, DataDir: dataDir}
	s.Config.Node.Cgroup = fmt.Sprintf("coppice-%x", sum[:5])
	s.Config.Node.RunDir, s.Config.Node.VolumeDir = fmt.Sprintf("/run/coppice/%x/node", sum[:5]), fmt.Sprintf("/run/coppice/%x/volume", sum[:5])
	return s
}

func (j *nomadJobs) volumes() (paths []string) {
	for name := range j.hosts {
		paths = append(paths, j.host(j.nodeDir(name)).Volume())
	}
	return paths
}

func (j *nomadJobs) all() []allocation { return append(j.live(controlJob), j.live(nodeJob)...) }

// restart restarts every task of both jobs at once, and waits until the services serve.
func (j *nomadJobs) restart() error {
	before := map[string]allocation{}
	for _, a := range j.all() {
		before[a.ID] = a
	}
	for _, job := range []string{controlJob, nodeJob} {
		j.nomad("job", "restart", "-yes", "-on-error=fail", "-batch-size=100%", job)
	}
	j.eventually(func(c *assert.CollectT) {
		all := j.all()
		require.Len(c, all, 3*len(j.hosts))
		for _, a := range all {
			dataDir := filepath.Join(j.dir, "control", a.ID)
			if a.JobID == nodeJob {
				dataDir = j.nodeDir(a.NodeName)
			}
			for _, service := range nomadServices[a.TaskGroup] {
				require.Greater(c, a.TaskStates[service].Restarts, before[a.ID].TaskStates[service].Restarts, service)
				_, err := j.host(dataDir).Coppice(j.t.Context(), "service", "check", service)
				require.NoError(c, err)
			}
		}
	})
	return nil
}

func (j *nomadJobs) stop(job string) {
	j.nomad("job", "stop", "-detach", job)
	j.eventually(func(c *assert.CollectT) { assert.Empty(c, j.live(job)) })
}

// clear leaves nothing of the jobs, however the test went.
func (j *nomadJobs) clear() {
	for _, job := range []string{nodeJob, controlJob} {
		if _, err := j.try("job", "status", "-short", job); err == nil && len(j.live(job)) > 0 {
			j.stop(job)
		}
	}
	for name := range j.hosts {
		output, err := exec.Command(stack.Bin("coppice"), "service", "release", "--data-dir", j.nodeDir(name)).CombinedOutput()
		assert.NoError(j.t, err, "%s", output)
	}
}
