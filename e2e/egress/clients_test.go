package egress

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

// in returns a copy of the session that reports failures to a subtest.
func (s session) in(t *testing.T) session {
	return session{&rig{environment: s.environment, t: t, ctx: s.ctx}, s.id}
}

// privateRepository is a host whose /repo.git has a commit, and requires the host's secret.
func (r *rig) privateRepository() (h *host, repository string) {
	password := rand.Text()
	handler, repository := r.gitServer(password)
	h = r.site(handler)
	r.setSecret(h.secretName(), password, "--host", h.name)
	output, err := exec.CommandContext(r.ctx, "sh", "-ec", `git init -q "$1"; cd "$1"; echo 'hello from git' >README; git add .
		git -c user.name=Owner -c user.email=owner@hosts.test commit -qm First; git push -q "$2" HEAD:main`, "sh", r.t.TempDir(), repository).CombinedOutput()
	require.NoError(r.t, err, "%s", output)
	return h, repository
}

func (h *host) gitClone() string {
	return fmt.Sprintf("git clone -q https://agent:$%s@%s/repo.git", h.secretName(), h.name)
}

// No script here names a proxy or a certificate.
func TestUnmodifiedClientsWork(t *testing.T) {
	r := shared(t)
	site, registry := r.site(greeter), r.registry()
	git, _ := r.privateRepository()
	s := r.create("--allow", site.name, "--allow", registry.name, "--secret", git.secretName())
	assert.NotRegexp(t, "(?i)proxy", s.sh("env"))

	for _, client := range []struct{ name, script, want string }{
		{"curl", "curl -sS " + site.url("/"), greeting},
		{"curl without TLS", "curl -sS http://" + site.name, greeting},
		{"curl with no environment", "env -i curl -sS " + site.url("/"), greeting},
		{"urllib", fmt.Sprintf(`python3 -c 'from urllib.request import urlopen; print(urlopen(%q).read().decode())'`, site.url("/")), greeting},
		{"requests", fmt.Sprintf(`python3 -c 'from pip._vendor import requests; print(requests.get(%q).text)'`, site.url("/")), greeting},
		{"git", git.gitClone() + "; cat repo/README", "hello from git"},
		{"pip", registry.pipInstall() + "; python3 -m greeter", "hello from pip"},
		{"apt", `sudo rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] ` + registry.url("/debian") + ` ./' | sudo tee /etc/apt/sources.list >log
			{ sudo apt-get update && sudo apt-get install greeter; } &>log || cat log; cat /greeting`, "hello from apt"},
	} {
		t.Run(client.name, func(t *testing.T) { assert.Equal(t, client.want, s.in(t).sh(client.script)) })
	}
}

func TestAnAgentsTypicalWorkflow(t *testing.T) {
	r := shared(t)
	git, repository := r.privateRepository()
	registry, key, words := r.registry(), rand.Text(), lockstep()
	model := r.site(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("X-Api-Key") != key {
			http.Error(w, "bad key", http.StatusUnauthorized)
			return
		}
		words.ServeHTTP(w, req)
	}))
	r.setSecret(model.secretName(), key, "--host", model.name, "--header", "X-Api-Key")
	ask := model.followEvents(`-H "X-Api-Key: $` + model.secretName() + `" -d '{"stream": true}'`)

	parent := r.create("--secret", git.secretName(), "--secret", model.secretName(), "--allow", registry.name)
	parent.sh(git.gitClone() + "; git config --global user.name Agent; git config --global user.email agent@hosts.test")
	parent.sh(registry.pipInstall())
	parent.sh(ask + " >repo/answers")

	child := parent.fork()
	child.sh("python3 -m greeter >repo/greeting")
	r.coppice("suspend", child.id)
	r.coppice("restore", child.id)
	child.sh(ask + " >>repo/answers")
	child.sh("cd repo; git add .; git commit -qm Work; git push -q origin main")

	assert.Equal(t, allEvents+"\n"+allEvents+"\nhello from pip\n", testbed.Run(t, "git", "-C", repository, "show", "main:answers", "main:greeting"))
	assert.Equal(t, "First", parent.sh("git -C repo log --format=%s"))
}
