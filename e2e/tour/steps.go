package tour

import (
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/coppice/coppice/e2e/stack"
)

//go:embed server.py
var server []byte

type step struct {
	// name is for a report, and title for somebody who watches.
	name, title string
	run         func(*tour)
}

var (
	oneMachineSteps = slices.Concat(
		[]step{{"Up", "Start Coppice. The first time on a machine, this builds the base template.", (*tour).up}},
		opening, middle,
		[]step{{"DownAndUp", "Take all of Coppice down, and bring it up again.", func(t *tour) { t.down(); t.up() }}},
		ending,
		[]step{{"CleanUp", "Clean up.", func(t *tour) { t.coppice("rm", "box"); t.down() }}})

	deploymentSteps = slices.Concat(
		opening,
		[]step{{"RestartWhileRunning", "Restart every service while the session runs.", restartUnderSession}},
		middle,
		[]step{{"RestartWhileSuspended", "Restart every service while it is suspended.", restart}},
		ending,
		[]step{{"CleanUp", "Clean up.", func(t *tour) { t.coppice("rm", "box") }}})

	opening = []step{
		{"Create", "Create a session: a Linux computer of your own.", create},
		{"Server", "Start a server that holds a random token and a counter, only in memory.", serve},
		{"Repository", "Make a git repository.", makeRepository},
	}
	middle = []step{
		{"Fork", "Fork three ways, memory and all.", fork},
		{"Rollback", "Take a full snapshot, wreck the session, and roll back.", rollBack},
		{"Suspend", "Suspend the session to storage.", suspend},
	}
	ending = []step{
		{"Restore", "Restore the session.", restore},
		{"Undo", "Run rm -rf by mistake, and undo it.", undo},
		{"Secret", "Call an HTTPS API, on this machine, with a token that the session never has.", useSecret},
		{"NoSecretInSnapshot", "Search the session's memory and disk for that token.", searchSnapshot},
	}
)

func restart(t *tour) { t.do("(restart every service)", t.restart) }

func restartUnderSession(t *tour) {
	before := t.sandboxes()
	restart(t)
	t.check(t.hasRepository() && len(before) == 1 && slices.Equal(before, t.sandboxes()), "The same sandbox runs on.")
}

func (t *tour) up() { t.do("coppice up --detach "+quote(t.stack.Flags), t.stack.Up) }

func (t *tour) down() {
	t.do("coppice down", func() error { return t.stack.Down() })
	t.check(t.err == nil, "No process, mount, loop device, control group or namespace is left.")
}

// answers asks a session's server, and reports whether it has the token and this count.
func (t *tour) answers(session string, count int) bool {
	return t.coppice("exec", session, "--", "curl", "-sS", "localhost:8000") == fmt.Sprintf("token %s count %d", t.token, count)
}

func (t *tour) hasRepository() bool {
	return t.coppice("exec", "box", "--", "git", "-C", "repo", "log", "--format=%s") == "First"
}

func create(t *tour) {
	t.sessionID = t.coppice("create", "--name", "box")
	t.check(t.coppice("exec", "box", "--", "whoami") == "user", "It takes commands at once.")
}

func serve(t *tour) {
	file := filepath.Join(filepath.Dir(t.stack.DataDir), "server.py")
	t.do("coppice cp server.py box:", func() error {
		if err := os.WriteFile(file, server, 0o644); err != nil {
			return err
		}
		_, err := t.stack.Coppice(t.ctx, "cp", file, "box:")
		return err
	})
	t.coppice("exec", "-d", "box", "--", "python3", "server.py")
	answer := t.coppice("exec", "--timeout", stack.Scaled(30*time.Second).String(), "box", "--",
		"sh", "-c", "until curl -s localhost:8000; do sleep 0.1; done")
	_, err := fmt.Sscanf(answer, "token %s count 1", &t.token)
	t.check(err == nil && t.answers("box", 2), "The server keeps its token, and counts.")
}

func makeRepository(t *tour) {
	t.sh("git config --global user.name Demo && git config --global user.email demo@example.com")
	t.sh("git init -q repo && cd repo && echo hello >README && git add . && git commit -qm First")
	t.check(t.hasRepository(), "The repository has a commit.")
}

func fork(t *tour) {
	children := strings.Fields(t.coppice("fork", "-n", "3", "box"))
	t.check(len(children) == 3, "There are three children.")
	for i, child := range children {
		t.check(t.answers(child, 3) && t.answers(child, 4), fmt.Sprintf("Child %d has the token, and counts on by itself.", i+1))
	}
	t.check(t.answers("box", 3), "So does the parent.")
	t.coppice(append([]string{"rm"}, children...)...)
}

func rollBack(t *tour) {
	t.coppice("snapshot", "--full", "--name", "good", "box")
	t.sh("rm -rf repo; pkill python3")
	t.check(t.sh("test -e repo || curl -s localhost:8000 || echo both gone") == "both gone", "The repository and the server are gone.")
	t.coppice("rollback", "box", "good")
	t.check(t.hasRepository(), "The repository is back.")
	t.check(t.answers("box", 4), "The server is back, with the token and the count that it had.")
}

func suspend(t *tour) {
	before := t.sandboxes()
	t.coppice("suspend", "box")
	after := t.sandboxes()
	t.check(strings.Contains(t.coppice("ls"), "suspended"), "The session is suspended.")
	t.check(len(before) == 1 && len(after) == 0, "No sandbox of it is left on this machine.")
}

func restore(t *tour) {
	t.coppice("restore", "box")
	t.check(t.answers("box", 5), "The same server answers with the same token.")
	t.check(t.hasRepository(), "The repository is there too.")
}

func undo(t *tour) {
	t.coppice("update", "box", "--undo")
	t.sh("echo precious >repo/uncommitted")
	t.coppice("exec", "box", "--", "rm", "-rf", "repo")
	t.check(t.sh("test -e repo || echo gone") == "gone", "The repository is gone, and nobody took a snapshot.")
	t.coppice("undo", "box")
	t.check(t.hasRepository() && t.sh("cat repo/uncommitted") == "precious", "It is back, with what was written a moment before.")
}
