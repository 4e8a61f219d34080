package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestUndoTakesBackCommandsOneByOne(t *testing.T) {
	s := shared(t).createBy("--undo")
	s.cli("exec", s.id, "--", "sh", "-c", "mkdir work; echo draft >work/text")
	s.cli("exec", s.id, "--", "rm", "-rf", "work")
	assert.Regexp(t, `(?m) rm -rf work$`, s.cli("snapshots", s.id))
	s.sh("test ! -e work")

	code, _, stderr := outcome(t, s.Command(s.ctx, "undo", s.id))
	require.Zero(t, code, stderr)
	assert.Contains(t, stderr, "took back: rm -rf work")
	assert.Equal(t, "draft", s.sh("cat work/text"))
	assert.Regexp(t, `(?s)\| \* .*left by a rollback.*\|/`, s.cli("tree", s.id))

	s.cli("undo", s.id)
	s.sh("test ! -e work")
	code, _, stderr = outcome(t, s.Command(s.ctx, "undo", s.id))
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "nothing to undo")
}

func TestUndoTakesBackALineTypedInAShell(t *testing.T) {
	s := shared(t).create()
	shell := s.openShell()
	// Typed ahead, so that each line waits in the terminal while the one before is marked.
	shell.expect("echo kept >file\rrm file\recho $((6*7))\r", "42")
	shell.expect("exit\r", "logout")
	require.NoError(t, shell.Wait())

	code, _, stderr := outcome(t, s.Command(s.ctx, "undo", s.id))
	require.Zero(t, code, stderr)
	assert.Contains(t, stderr, "took back: rm file")
	assert.Equal(t, "kept", s.sh("cat file"))
	assert.Contains(t, s.cli("snapshots", s.id), "echo kept >file", "the first line of an empty history")
}

func TestDiffAndCopyReadThePastWithoutWaking(t *testing.T) {
	s := shared(t).create()
	s.sh(`mkdir -p p/gone; cd p; seq 3 >edited; echo same >touched; echo one >swapped; echo x >gone/file
		echo x >mode; ln -s a link; printf 'a\0' >binary; echo odd >$'\xff'; sudo install -m 600 edited private`)
	s.cli("snapshot", "--name", "before", s.id)
	s.sh(`cd p; sed -i s/2/two/ edited; touch touched; echo two >swapped; rm -r gone $'\xff'
		chmod +x mode; ln -sf b link; printf 'b\0' >binary; echo new >$'\e[2J'; sudo sed -i 1d private`)
	s.suspend()

	assert.Equal(t, `added   /home/user/p/\x1b[2J
changed /home/user/p/binary
changed /home/user/p/edited
removed /home/user/p/gone/
removed /home/user/p/gone/file
changed /home/user/p/link
changed /home/user/p/mode
changed /home/user/p/private
changed /home/user/p/swapped
removed /home/user/p/�`, s.cli("diff", s.id, "before"))
	assert.Equal(t, "--- a/home/user/p/edited\n+++ b/home/user/p/edited\n@@ -1,3 +1,3 @@\n 1\n-2\n+two\n 3", s.cli("diff", s.id, "before", "p/edited"))
	whole := s.cli("diff", s.id, "before", "--", "p")
	for _, part := range []string{"binary (binary)", "0644 of user:user became file 0755", "link to a", "-odd", "private\n@@ -1,3 +1,2 @@\n-1"} {
		assert.Contains(t, whole, part)
	}
	var changes []struct{ Kind, Path string }
	require.NoError(t, json.Unmarshal([]byte(s.cli("diff", "--json", s.id, "before", "p/gone")), &changes))
	assert.Equal(t, []struct{ Kind, Path string }{{"removed", "/home/user/p/gone"}, {"removed", "/home/user/p/gone/file"}}, changes)
	assert.Empty(t, s.cli("diff", s.id, "before", "before", "./p"))

	assert.Equal(t, "odd", s.cli("cp", s.id+"@before:p/\xff", "-"))
	local := t.TempDir()
	s.cli("cp", s.id+"@before:/home/user/p/gone", local)
	content, err := os.ReadFile(filepath.Join(local, "gone", "file"))
	require.NoError(t, err)
	assert.Equal(t, "x\n", string(content))
	for pattern, args := range map[string][]string{
		"neither point":     {"diff", s.id, "before", "/nowhere"},
		"nonesuch":          {"diff", s.id, "nonesuch"},
		"permission denied": {"cp", s.id + "@before:p/private", "-"},
		"cannot be written": {"cp", local, s.id + "@before:p"},
		"point is empty":    {"cp", s.id + "@:p/edited", "-"},
	} {
		code, _, stderr := outcome(t, s.Command(s.ctx, args...))
		assert.Equal(t, 1, code, args)
		assert.Contains(t, stderr, pattern)
	}
	assert.Equal(t, suspended, s.get().GetState())

	s.cli("cp", s.id+"@before:p/edited", s.id+":p/")
	assert.Equal(t, "1\n2\n3\ntwo", s.sh("cat p/edited p/swapped"))
}
