//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/docker"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/e2e/tour"
	"github.com/coppice/coppice/internal/baseimage"
)

// composeProject is deploy/compose on an engine. The commands are those of docs/compose.md.
type composeProject struct {
	*dockerEngine
	user *stack.Stack
}

func TestCompose(t *testing.T) {
	world := newExternalServers(t)
	p := newComposeProject(t, world)
	p.must("docker compose run --rm -T setup") // The engine is older than 23.
	p.must("docker compose up --wait")
	p.must("docker compose cp scheduler:/var/lib/coppice/client .; docker compose cp scheduler:/usr/local/lib/coppice/coppice client/")
	p.user = newUser(t, strings.Replace(p.must("cat client/client.env"), "=ca.pem", "="+p.Dir+"/client/ca.pem", 1))
	require.Contains(t, p.must("COPPICE_DATA_DIR=client client/coppice node ls"), "gvisor")
	p.checkEdge()
	p.checkPrivileges()

	// Each container is stopped and started, and then replaced with the settings that the rest of the tour needs.
	restarts := []string{"docker compose restart; docker compose up --wait", "cat gateway.yaml >>config/coppice.yaml; docker compose up --wait --force-recreate"}
	require.NoError(t, tour.OnDeployment(t.Context(), tour.Deployment{
		User: p.user, Site: world.tour, Volumes: p.volumes,
		Restart: func() error {
			_, err := p.Run(restarts[0])
			restarts = restarts[1:]
			return err
		},
	}))

	t.Log("A request waits for its approval.")
	world.checkApprovals(t, p.user)

	p.coppice("create", "--name", "box")
	p.coppice("exec", "-d", "box", "--", "sleep", "12345")
	t.Log("A sandbox outlives its node's container being killed and removed.")
	before := p.sandboxes()
	p.must("docker compose kill node; docker compose rm --force node; docker compose up --wait")
	p.requireSessionOn("node")
	require.Equal(t, before, p.sandboxes())

	t.Log("Metrics are turned on, and a second node joins and takes the session.")
	p.Env = append(p.Env, "COMPOSE_PROFILES=second-node", "COMPOSE_FILE="+p.files("compose.yaml", "compose.metrics.yaml"))
	p.must("docker compose up --wait")
	p.checkMetrics()
	p.must("docker compose exec -T node coppice volume grow 13GiB")
	p.must("docker compose exec -T node coppice service leave")
	p.requireSessionOn("node-2")

	t.Log("The stack goes down, leaving nothing but its volumes, and comes up with the session.")
	groups := p.sandboxGroups()
	require.NotEmpty(t, groups)
	p.must("$CHECKOUT/deploy/compose/down")
	_, err := p.Run("$CHECKOUT/deploy/compose/down")
	require.ErrorContains(t, err, "No node is running")
	for _, group := range groups {
		require.NoDirExists(t, group)
	}
	require.NotContains(t, p.must("cat "+filepath.Dir(p.Root)+"/mountinfo"), "/run/"+p.Name)
	p.Env = append(p.Env, "COMPOSE_PROFILES=")
	p.must("docker compose up --wait")
	p.requireSessionOn("node")
}

func newComposeProject(t *testing.T, world *externalServers) *composeProject {
	p := &composeProject{dockerEngine: startDockerEngine(t)}
	p.Env = append(p.Env, "CHECKOUT="+stack.Checkout(), "COMPOSE_PROJECT_NAME="+p.Name, "COMPOSE_DISABLE_ENV_FILE=1",
		"COMPOSE_FILE="+p.files("compose.yaml"), "COMPOSE_BAKE=false",
		"BASE_IMAGE=local-debian", "GO_IMAGE=local-debian", "TOOLS_IMAGE=local-tools", "PROGRAMS_IMAGE=local-programs",
		"COPPICE_VOLUME_SIZE=12GiB", "COPPICE_API_PORT=17420", "COPPICE_EDGE_PORT=17423")
	p.must(`docker import "$TOOLS/docker/debian.tar" local-debian
		tar -c -C "$CHECKOUT/bin" --transform 's,^\.,usr/local/lib/coppice,' . | docker import - local-programs
		cp "$TOOLS/docker/debian.tar" tools.tar
		tar -rhf tools.tar -C "$TOOLS" --transform 's,^,./usr/local/bin/,' vault minio
		docker import tools.tar local-tools`)

	gateway := world.gateway()
	p.must("mkdir config; cat " + strings.Join(gateway["ca_files"].([]string), " ") + " >config/outside.pem")
	gateway["ca_files"] = []string{"/etc/coppice/outside.pem"}
	section, err := json.Marshal(gateway)
	require.NoError(t, err)
	p.write("gateway.yaml", "gateway: "+string(section))
	p.write("config/coppice.yaml", "node: {pool_size: 1, isolation: gvisor}\nscheduler: {default_size: {cpus: 1}}\n")
	// Nothing can be downloaded, so builds get no network, and the nodes this machine's base image.
	p.write("test.yaml", fmt.Sprintf(`{services: {
		redis: &offline {build: {network: none}}, s3: *offline, vault: *offline,
		setup: {<<: *offline, volumes: [&config "%s/config:/etc/coppice:ro"]},
		node: &node {volumes: [*config, "%s:/var/cache/coppice:ro"]},
		node-2: *node}}`, p.Dir, baseimage.CacheDir))

	t.Cleanup(func() {
		p.Env = append(p.Env, "COMPOSE_PROFILES=second-node")
		if t.Failed() {
			t.Log(p.Run("docker compose ps --all; docker compose logs --tail 25"))
		}
		p.must("$CHECKOUT/deploy/compose/down --force --volumes")
	})
	return p
}

// files lists shipped files, and then the test's own, for COMPOSE_FILE.
func (p *composeProject) files(names ...string) (list string) {
	for _, name := range names {
		list += filepath.Join(stack.Checkout(), "deploy", "compose", name) + ":"
	}
	return list + filepath.Join(p.Dir, "test.yaml")
}

func (p *composeProject) coppice(args ...string) string {
	p.t.Helper()
	return must(p.t, p.user, args...)
}

func (p *composeProject) requireSessionOn(node string) {
	p.t.Helper()
	require.Equal(p.t, "1", p.coppice("exec", "box", "--", "pgrep", "-cfx", "sleep 12345"))
	require.Regexp(p.t, `"node":\s*"`+node+`"`, p.coppice("inspect", "--json", "box"))
}

func (p *composeProject) volumes() []string {
	found, _ := filepath.Glob(p.Root + "/run/" + p.Name + "-node*/*/volume")
	return found
}

// sandboxes lists those that sessions have.
func (p *composeProject) sandboxes() (ids []string) {
	for _, volume := range p.volumes() {
		host := &stack.Stack{}
		host.Config.Node.VolumeDir = volume
		found, err := host.Sandboxes()
		require.NoError(p.t, err)
		for _, one := range found {
			if one.SessionID != "" {
				ids = append(ids, one.ID)
			}
		}
	}
	require.NotEmpty(p.t, ids)
	return ids
}

func (p *composeProject) sandboxGroups() (groups []string) {
	for _, volume := range p.volumes() {
		groups = append(groups, docker.ControlGroups("coppice-"+filepath.Base(filepath.Dir(volume)))...)
	}
	return groups
}

// checkEdge has the edge call the API, from the published port.
func (p *composeProject) checkEdge() {
	request, err := http.NewRequestWithContext(p.t.Context(), http.MethodGet, p.must(". client/client.env; echo $E2B_API_URL/v2/sandboxes"), nil)
	require.NoError(p.t, err)
	request.Header.Set("X-Api-Key", p.must(". client/client.env; echo $E2B_API_KEY"))
	response, err := http.DefaultTransport.RoundTrip(request)
	require.NoError(p.t, err)
	defer response.Body.Close()
	require.Equal(p.t, http.StatusOK, response.StatusCode)
}

// checkMetrics has a real Prometheus scrape both nodes and the rest, of which nothing more is published.
func (p *composeProject) checkMetrics() {
	p.must(`mkdir prometheus; cp "$CHECKOUT/deploy/monitoring/alerts.yml" prometheus
		sed 's/# - targets/- targets/; s/15s/2s/' "$CHECKOUT/deploy/compose/prometheus.yml" >prometheus/prometheus.yml
		docker run --detach --name prometheus --network "$COMPOSE_PROJECT_NAME"_metrics -v "$PWD/prometheus:/etc/prometheus:ro" \
			-v "$TOOLS/prometheus:/tools:ro" local-debian /tools/prometheus --config.file /etc/prometheus/prometheus.yml`)
	defer p.must("docker rm --force prometheus")
	require.EventuallyWithT(p.t, func(c *assert.CollectT) {
		answer, err := p.Run(`docker exec prometheus /tools/promtool query instant http://127.0.0.1:9090 'sum(up{job="coppice"}) + sum(coppice_node_ready) / 10'`)
		require.NoError(c, err)
		assert.Contains(c, answer, "=> 10.2 ", "ten services, and two nodes that are ready")
	}, stack.Scaled(time.Minute), time.Second)
	require.ElementsMatch(p.t, []string{"127.0.0.1:17420->7420/tcp", "127.0.0.1:17423->7423/tcp"}, strings.Fields(p.must("docker ps --format '{{.Ports}}'")))
}

// checkPrivileges checks the users and capabilities of the running processes.
func (p *composeProject) checkPrivileges() {
	running := strings.Fields(p.must("docker compose ps --services"))
	require.Len(p.t, running, 10)
	for _, service := range running {
		status := p.must(`cat /proc/$(docker inspect --format '{{.State.Pid}}' $(docker compose ps --quiet ` + service + `))/status`)
		require.Equal(p.t, service == "node", strings.Contains(status, "\nUid:\t0\t"), service)
		require.Equal(p.t, service != "node", strings.Contains(status, "\nCapBnd:\t0000000000000000\n"), service)
	}
	for _, secret := range []string{"redis-password", "s3-password", "join-token", "vault/token"} {
		require.Equal(p.t, fmt.Sprint(secret == "vault/token"),
			p.must("docker compose exec -T credentials sh -c 'test -r /secrets/"+secret+" && echo true || echo false'"), secret)
	}
}
