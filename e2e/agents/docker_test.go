//go:build long

package agents

import (
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// importTools makes the image "tools" of BusyBox and curl. It has a device file, and no root certificates.
const importTools = `
mkdir -p tools/bin tools/www tools/tmp
install /tmp/busybox tools/bin
for name in $(tools/bin/busybox --list | grep -vx busybox); do ln -s busybox tools/bin/$name; done
cp --parents /usr/bin/curl $(ldd /usr/bin/curl | grep -o '/[^ ]*') tools
tar -c -C tools . -C / dev/null | docker import - tools
sudo rm -r tools`

// Two services have the same port, which one also publishes. The client stays connected to the second.
const composeFile = `
name: app
services:
  one:
    build: .
    command: sh -c 'echo one >/www/index.html; exec httpd -f -p 80 -h /www'
    ports: ["80:80"]
    networks: [front]
    healthcheck: {test: "wget -qO- http://localhost/", interval: 2s}
  two:
    image: tools
    command: sh -c 'echo two >/www/index.html; echo start >>/data/starts; nc -l -p 7 -e cat & exec httpd -f -p 80 -h /www'
    ports: ["8080:80"]
    networks: {front: {aliases: [second]}, back: {}}
    volumes: [data:/data]
    restart: always
  client:
    image: tools
    command: sh -c 'exec 3>/tmp/deleted; rm /tmp/deleted; until wget -qO- two; do sleep 0.1; done; while sleep 0.1; do echo; done | nc two 7 >/tmp/echoes'
    networks: [back]
    init: true
networks: {front: {}, back: {internal: true}}
volumes: {data: {}}
`

var buildDocker sync.Once

func (r *rig) createDocker(flags ...string) string {
	buildDocker.Do(func() { r.coppice("template", "build", "docker") })
	id := r.create(append([]string{"--template", "docker"}, flags...)...)
	r.coppice("cp", tool("test-images", "bin", "busybox"), id+":/tmp/busybox")
	r.sh(id, importTools)
	return id
}

func (r *rig) lines(id, script string) []string {
	r.t.Helper()
	return strings.Fields(r.sh(id, script))
}

func TestDockerGoesOutThroughTheGateway(t *testing.T) {
	r := newRig(t)
	id := r.createDocker("--allow", siteName)
	fetch := "curl -fsS -H X-Token:hello https://" + siteName

	image := strings.Replace(theRegistry.image, registryAddress, siteName, 1)
	r.sh(id, "echo '"+registryPassword+"' | docker login --password-stdin -u "+registryUser+" "+siteName+"; docker pull "+image)
	assert.Equal(t, strings.Fields("/data: emptied same special through /data/emptied: new"), r.lines(id, "docker run --rm "+image+" ls /data /data/emptied"))

	assert.Contains(t, r.sh(id, "docker run --rm tools "+fetch), "hello")
	assert.Contains(t, r.sh(id, "docker run -d --name idle tools sleep 1000; docker exec idle "+fetch), "hello")
	assert.Contains(t, r.sh(id, "docker run --rm tools curl -sS https://other.agents.test"), "Denied by the Coppice gateway")
	r.sh(id, "docker network create --internal closed")
	address := r.lines(id, "getent hosts "+siteName)[0]
	for _, network := range []string{"none", "closed"} {
		assert.Equal(t, "7", r.sh(id, "docker run --rm --network "+network+" tools curl -s http://"+address+" || echo $?"), network)
	}

	r.sh(id, "printf 'FROM tools\\nRUN --mount=type=cache,target=/cache "+fetch+" >/fetched\\n' | docker build -t built -; docker commit idle committed")
	assert.Contains(t, r.sh(id, "docker run --rm built cat /fetched"), "hello")
	for _, image := range []string{"built", "committed"} {
		assert.NotContains(t, r.sh(id, "docker image inspect "+image+"; docker export $(docker create "+image+" sh) | tar -t"), "coppice", image)
	}
}

func TestDockerRun(t *testing.T) {
	r := newRig(t)
	id := r.createDocker("--memory", "1GiB")
	assert.Equal(t, "written", r.sh(id, "docker run --rm -v $PWD:/home tools sh -c 'echo written >/home/file' 2>&1; cat file"))
	assert.Equal(t, "7", r.sh(id, "docker run --rm tools sh -c 'exit 7' || echo $?"))

	r.sh(id, `docker run -d --name web -p 81:81 -p 9000:9000 tools sh -c 'trap "exit 3" TERM; echo web >/www/index.html
		httpd -p 127.0.0.1:9000 -h /www; httpd -p [::1]:9001 -h /www; httpd -p 80 -h /www; touch /tmp/ready; while sleep 0.1; do :; done'
		docker exec web sh -c 'until [ -e /tmp/ready ]; do sleep 0.1; done'`)
	web := r.sh(id, "docker inspect -f '{{.NetworkSettings.IPAddress}}' web")
	assert.Equal(t, strings.Fields("web web web web"), r.lines(id, "docker run --rm --network container:web tools curl -fsSg 127.0.0.1 [::1] localhost:9000 [::1]:9001"))
	// Only the first is open: the others are another container's, only on localhost, or only published.
	assert.Equal(t, strings.Fields("0 7 7 7 7"), r.lines(id, "docker run --rm tools sh -c 'for url in "+
		web+" localhost [::1]:9001 "+web+":9000 "+web+":81; do curl -gso /dev/null $url; echo $?; done'"))
	r.sh(id, "docker run --rm tools ping -c1 -W5 "+web)

	assert.Equal(t, "137", r.sh(id, "docker run --rm tools dd if=/dev/zero of=/dev/null bs=1100M || echo $?"))
	assert.Equal(t, "137", r.sh(id, "timeout -k 5 60 docker run --rm tools tail /dev/zero || echo $?"), "memory that grows a little at a time")
	assert.Equal(t, "3", r.sh(id, "docker stop web >/dev/null; docker wait web"), "only the largest container ran out of memory")
}

func TestDockerComposeSurvivesSnapshots(t *testing.T) {
	r := newRig(t)
	id := r.createDocker()
	r.coppice("cp", write(t, map[string]string{"compose.yaml": composeFile, "Dockerfile": "FROM tools\nRUN touch /built\n"})+"/.", id+":app")
	r.sh(id, "cd app; docker compose up --wait; docker run -d --network none tools sleep 1000")
	works := func(id string) {
		t.Helper()
		assert.Equal(t, []string{"one", "two", "one", "two", "two", "one", "start"}, r.lines(id, `
			curl -fsS localhost localhost:8080
			docker exec app-one-1 curl -fsS localhost two second
			docker run --rm --network app_front -v app_data:/data tools sh -c 'curl -fsS one; cat /data/starts'`))
		// The server takes only one connection, so this is still the first.
		echoes := r.lines(id, "docker exec app-client-1 sh -c 'wc -l </tmp/echoes; sleep 2; wc -l </tmp/echoes'")
		before, _ := strconv.Atoi(echoes[0])
		after, _ := strconv.Atoi(echoes[1])
		assert.Greater(t, after, before)
	}
	works(id)
	assert.Empty(t, r.sh(id, "docker exec app-one-1 sh -c 'nslookup client | grep 172 || true'"), "they share no network")

	snapshot := r.coppice("snapshot", "--full", id)
	fork := r.coppice("fork", id)
	t.Cleanup(func() { _, _ = r.Coppice(r.ctx, "rm", fork) })
	works(fork)
	works(id)

	r.sh(id, "cd app; docker compose down --timeout 0")
	assert.Equal(t, []string{"docker0"}, r.lines(id, `grep -oE 'docker0|br-\w+' /proc/net/dev`))
	r.coppice("rollback", id, snapshot)
	works(id)

	r.coppice("suspend", fork)
	r.coppice("restore", fork)
	works(fork)

	r.coppice("suspend", fork)
	r.coppice("restore", "--disk-only", fork)
	require.NoError(t, stack.Eventually(r.ctx, time.Minute, func() error {
		return errorOf(r.Coppice(r.ctx, "exec", fork, "--", "sh", "-c", "docker version && curl -fsS localhost:8080"))
	}))
	assert.Equal(t, []string{"start", "start"}, r.lines(fork, "docker run --rm -v app_data:/data app-one cat /built /data/starts"))
}

// A container's connections pass through its tracer, and a snapshot can come at any point of that.
func TestDockerIsSavedWhileConnecting(t *testing.T) {
	r := newRig(t)
	id := r.createDocker()
	r.sh(id, "docker run -d --name busy tools curl -s 'http://localhost:1/[1-100000000]'")
	for range 8 {
		r.coppice("snapshot", "--full", id)
	}
	r.coppice("rollback", id, r.coppice("snapshot", "--full", id))
	assert.Equal(t, "curl", r.sh(id, "sleep 1; docker exec busy cat /proc/1/comm"))
}

func TestDockerContainersCrashAndChangeNetworks(t *testing.T) {
	r := newRig(t)
	id := r.createDocker()
	r.sh(id, "cd /; tar -c bin lib lib64 usr/lib64 usr/bin/python3* usr/lib/python3* usr/lib/*-linux-gnu | docker import - python")
	for _, crash := range []string{"import ctypes; ctypes.string_at(0)", "import os; os.abort()"} {
		assert.Equal(t, "139", r.sh(id, "timeout -s KILL 60 docker run --rm python python3 -c '"+crash+"' || echo $?"), crash)
	}
	assert.Equal(t, []string{"4", "6"}, r.lines(id, `docker run --rm python python3 -c 'import socket
servers = {4: socket.create_server(("0.0.0.0", 81)), 6: socket.create_server(("::", 81), family=socket.AF_INET6)}
for version, address in (4, "127.0.0.1"), (6, "::1"):
    socket.create_connection((address, 81)).send(b"%d" % version)
    servers[version].settimeout(10)
    print(servers[version].accept()[0].recv(1).decode())'`))

	assert.Equal(t, []string{"first", "first", "second", "first"}, r.lines(id, `
		serve() { docker run -d --name $1 $2 tools sh -c "echo $1 >/www/index.html; exec httpd -f -p 80 -h /www" >/dev/null; }
		fetch() { docker run --rm --network $1 tools curl -fs --retry 20 --retry-connrefused --retry-delay 1 $2; }
		docker network create other >/dev/null
		serve first '-p 8080:80'; docker network connect other first; fetch other first
		docker network disconnect bridge first; serve second
		fetch other first; fetch bridge $(docker inspect -f '{{.NetworkSettings.IPAddress}}' second); curl -fsS localhost:8080`))
}
