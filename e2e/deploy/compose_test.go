//go:build deploy

package deploy

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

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
	site := newSite(t)
	p := newComposeProject(t, site)
	p.must("docker-compose up --wait")
	p.must("docker-compose cp scheduler:/var/lib/coppice/client .")
	p.user = newUser(t, strings.Replace(p.must("cat client/client.env"), "=ca.pem", "="+p.dir+"/client/ca.pem", 1))
	require.Contains(t, p.must("COPPICE_DATA_DIR=client $CHECKOUT/bin/coppice node ls"), "gvisor")
	p.checkEdge()
	p.checkRights()

	// First each container is replaced, and then each is stopped and started.
	restarts := []string{"docker-compose up --wait --force-recreate", "docker-compose restart; docker-compose up --wait"}
	require.NoError(t, tour.OnDeployment(t.Context(), tour.Deployment{
		User: p.user, Site: site, Volumes: p.volumes,
		Restart: func() error {
			_, err := p.try(restarts[0])
			restarts = restarts[1:]
			return err
		},
	}))

	p.coppice("create", "--name", "keeper")
	p.coppice("exec", "-d", "keeper", "--", "sleep", "12345")
	t.Log("A sandbox outlives its node's container being killed and removed.")
	before := p.sandboxes()
	p.must("docker-compose kill node; docker-compose rm --force node; docker-compose up --wait")
	p.requireKeeperOn("node")
	require.Equal(t, before, p.sandboxes())

	t.Log("A second node joins, and takes the session.")
	p.env = append(p.env, "COMPOSE_PROFILES=second-node")
	p.must("docker-compose up --wait")
	p.must("docker-compose exec -T node coppice service leave")
	p.requireKeeperOn("node-2")

	t.Log("The stack goes down, leaving nothing but its volumes, and comes up with the session.")
	p.must("docker-compose exec -T node-2 coppice service leave")
	groups := p.sandboxGroups()
	require.NotEmpty(t, groups)
	p.takeDown()
	for _, group := range groups {
		require.NoDirExists(t, group)
	}
	require.NotContains(t, p.must("cat "+filepath.Dir(p.root)+"/mountinfo"), "/run/"+p.name)
	p.env = append(p.env, "COMPOSE_PROFILES=")
	p.must("docker-compose up --wait")
	p.requireKeeperOn("node")
}

func newComposeProject(t *testing.T, site *tour.Site) *composeProject {
	p := &composeProject{dockerEngine: startDockerEngine(t)}
	p.env = append(p.env, "CHECKOUT="+stack.Checkout(), "COMPOSE_PROJECT_NAME="+p.name, "COMPOSE_DISABLE_ENV_FILE=1",
		"COMPOSE_FILE="+stack.Checkout()+"/deploy/compose/compose.yaml:"+p.dir+"/test.yaml", "COMPOSE_BAKE=false",
		"BASE_IMAGE=local-debian", "GO_IMAGE=local-debian", "TOOLS_IMAGE=local-tools", "PROGRAMS_IMAGE=local-programs",
		"COPPICE_VOLUME_SIZE=12GiB", "COPPICE_API_PORT=17420", "COPPICE_EDGE_PORT=17423")
	p.must(`docker import "$TOOLS/docker/debian.tar" local-debian
		tar -c -C "$CHECKOUT/bin" --transform 's,^\.,usr/local/lib/coppice,' . | docker import - local-programs
		cp "$TOOLS/docker/debian.tar" tools.tar
		tar -rhf tools.tar -C "$TOOLS" --transform 's,^,./usr/local/bin/,' vault minio
		docker import tools.tar local-tools`)

	authority, err := os.ReadFile(site.CAFile)
	require.NoError(t, err)
	p.write("config/site.pem", string(authority))
	p.write("config/coppice.yaml", fmt.Sprintf(`{node: {pool_size: 1, isolation: gvisor}, scheduler: {default_size: {cpus: 1}},
		gateway: {resolve: ["%s:443=%s"], resolver: "%s", ca_files: [/etc/coppice/site.pem]}}`, site.Name, site.Address, site.Resolver()))
	// The nodes cannot download Debian, so they get this machine's base image.
	p.write("test.yaml", fmt.Sprintf(`{services: {
		setup: {volumes: [&config "%s/config:/etc/coppice:ro"]},
		node: &node {volumes: [*config, "%s:/var/cache/coppice:ro"]},
		node-2: *node}}`, p.dir, baseimage.CacheDir))

	t.Cleanup(func() {
		p.env = append(p.env, "COMPOSE_PROFILES=second-node")
		if t.Failed() {
			t.Log(p.try("docker-compose ps --all; docker-compose logs --tail 25"))
		}
		p.takeDown()
		p.must("docker-compose down --volumes")
	})
	return p
}

func (p *composeProject) takeDown() {
	p.must(`docker-compose stop
		docker-compose run --rm --no-deps -T node service release
		docker-compose run --rm --no-deps -T node-2 service release
		docker-compose down`)
}

func (p *composeProject) coppice(args ...string) string {
	p.t.Helper()
	output, err := p.user.Coppice(p.t.Context(), args...)
	require.NoError(p.t, err)
	return output
}

func (p *composeProject) requireKeeperOn(node string) {
	p.t.Helper()
	require.Equal(p.t, "1", p.coppice("exec", "keeper", "--", "pgrep", "-cfx", "sleep 12345"))
	require.Regexp(p.t, `"node":\s*"`+node+`"`, p.coppice("inspect", "--json", "keeper"))
}

func (p *composeProject) volumes() []string {
	found, _ := filepath.Glob(p.root + "/run/" + p.name + "-node*/*/volume")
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
		groups = append(groups, controlGroups("coppice-"+filepath.Base(filepath.Dir(volume)))...)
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

// checkRights looks at what really runs.
func (p *composeProject) checkRights() {
	running := strings.Fields(p.must("docker-compose ps --services"))
	require.Len(p.t, running, 10)
	for _, service := range running {
		status := p.must(`cat /proc/$(docker inspect --format '{{.State.Pid}}' $(docker-compose ps --quiet ` + service + `))/status`)
		require.Equal(p.t, service == "node", strings.Contains(status, "\nUid:\t0\t"), service)
		require.Equal(p.t, service != "node", strings.Contains(status, "\nCapBnd:\t0000000000000000\n"), service)
	}
	for _, secret := range []string{"redis-password", "s3-password", "join-token", "vault/token"} {
		require.Equal(p.t, fmt.Sprint(secret == "vault/token"),
			p.must("docker-compose exec -T credentials sh -c 'test -r /secrets/"+secret+" && echo true || echo false'"), secret)
	}
}
