package agents

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASandboxIsAnOrdinaryMachine(t *testing.T) {
	r := newRig(t)
	const path = "/opt/tools/bin:/usr/bin:/bin"
	id := r.create("--cpus", "1", "--env", "PATH="+path)

	cmd := r.Command(r.ctx, "exec", id, "--", "setsid", "sh", "-c", "sleep 1; echo hi; exit 7")
	output, _ := cmd.Output()
	assert.Equal(t, []any{"hi\n", 7}, []any{string(output), cmd.ProcessState.ExitCode()})
	r.sh(id, "sleep 1000 >/dev/null 2>&1 &")
	assert.Equal(t, "1", r.sh(id, "trap '' TERM; kill 0; pgrep -cx sleep"), "a command's process group is its own")

	assert.Equal(t, path, r.coppice("exec", id, "--", "bash", "-lc", "echo $PATH"))
	assert.Equal(t, "/own:/usr/bin", r.coppice("exec", "--env", "PATH=/own:/usr/bin", id, "--", "sh", "-lc", "echo $PATH"))
	r.sh(id, "echo 'PATH=/added:$PATH' | sudo tee -a /etc/bash.bashrc")
	assert.Contains(t, r.coppice("exec", id, "--", "bash", "-lic", "echo $PATH"), "/added:"+path)
	assert.Equal(t, r.sh(id, "printenv SSL_CERT_FILE JAVA_TOOL_OPTIONS"), r.sh(id, "sudo printenv SSL_CERT_FILE JAVA_TOOL_OPTIONS"))

	const facts = `nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo
python3 -c 'import socket; print(socket.create_server(("::1", 0), family=socket.AF_INET6).getsockname()[0])'`
	assert.Equal(t, "1\n1\n1\n::1", r.sh(id, facts))
	r.coppice("suspend", id)
	assert.Equal(t, "1\n1\n1\n::1", r.sh(id, facts))
}

func TestAnUploadWritesAsAShellDoes(t *testing.T) {
	r := newRig(t)
	id := r.create()
	large := strings.Repeat(rand.Text(), 100_000)
	for name, content := range map[string]string{"small": "new", "large": large} {
		local := write(t, map[string]string{"linked": content, "foreign": content, "open": content, "locked/file": content})
		// A process holds `open`, and the user may write the other two but not replace them.
		r.sh(id, `mkdir -p `+name+`/locked; cd `+name+`; seq 100000 | tee linked open foreign >locked/file; ln linked other
sudo chown root:root foreign locked locked/file; sudo chmod 666 foreign locked/file; sleep 1000 3<open >/dev/null 2>&1 & echo $! >../holder`)
		check := `cd ` + name + `; cat other foreign locked/file /proc/$(cat ../holder)/fd/3; stat -c %U foreign; ls -A /tmp . locked | grep -c coppice || true`
		for _, file := range []string{"linked", "foreign", "open", "locked/file"} {
			r.coppice("cp", filepath.Join(local, file), id+":"+name+"/"+file)
		}
		assert.True(t, r.sh(id, check) == strings.Repeat(content, 4)+"root\n0", "%s files, one by one", name)

		r.sh(id, "cd "+name+"; echo old | tee linked open foreign >locked/file")
		r.coppice("cp", local+"/.", id+":"+name)
		assert.True(t, r.sh(id, check) == strings.Repeat(content, 4)+"root\n0", "%s files, in a folder", name)
	}

	local := write(t, map[string]string{"key": "new", "owned/file": "new"})
	r.sh(id, "install -m 600 /dev/null key; mkdir owned; sudo touch owned/file")
	r.coppice("cp", filepath.Join(local, "key"), id+":")
	assert.Contains(t, r.refused("cp", local+"/.", id+":"), "permission denied")
	assert.Equal(t, "600 3 user\n644 0 root", r.sh(id, "stat -c '%a %s %U' key owned/file"))
	require.NoError(t, os.Chmod(filepath.Join(local, "key"), 0o640))
	r.coppice("cp", id+":key", local)
	info, err := os.Stat(filepath.Join(local, "key"))
	require.NoError(t, err)
	assert.EqualValues(t, 0o640, info.Mode())

	r.sh(id, "mkdir split; touch split/a; ln split/a split/b")
	r.coppice("cp", write(t, map[string]string{"a": "one", "b": "two"})+"/.", id+":split")
	assert.Equal(t, "onetwo", r.sh(id, "cat split/a split/b"), "names that a folder no longer links")

	r.sh(id, "cp /bin/sleep program; ./program 1000 >/dev/null 2>&1 & echo $! >holder; until pgrep -x program; do :; done")
	r.coppice("cp", filepath.Join(write(t, map[string]string{"program": "new"}), "program"), id+":")
	assert.Equal(t, "new", r.sh(id, "cmp /proc/$(cat holder)/exe /bin/sleep; cat program"), "a running program is left alone")
}

func TestCopiesKeepHolesAndLocalLinks(t *testing.T) {
	r := newRig(t)
	id, local := r.create(), write(t, map[string]string{"in/sparse": "start", "out/sparse": "old"})
	require.NoError(t, os.Truncate(filepath.Join(local, "in/sparse"), 32<<20))
	require.NoError(t, os.Link(filepath.Join(local, "out/sparse"), filepath.Join(local, "other")))

	// gVisor reports holes as used, but the disk's free space is true.
	r.sh(id, "stat -fc %a . >free")
	r.coppice("cp", filepath.Join(local, "in"), id+":")
	r.sh(id, "touch existing; ln existing linked")
	r.coppice("cp", filepath.Join(local, "in/sparse"), id+":new")
	r.coppice("cp", filepath.Join(local, "in/sparse"), id+":existing")
	assert.Equal(t, "33554432 33554432 33554432", r.sh(id, "stat -c %s in/sparse new linked | xargs"))
	assert.Equal(t, "0", r.sh(id, "echo $((($(cat free) - $(stat -fc %a .)) / 256))"), "mebibytes used")

	r.coppice("cp", id+":new", filepath.Join(local, "new"))
	r.coppice("cp", id+":in/.", filepath.Join(local, "out"))
	for _, name := range []string{"new", "other"} {
		info, err := os.Stat(filepath.Join(local, name))
		require.NoError(t, err)
		assert.EqualValues(t, 32<<20, info.Size(), name)
		assert.Less(t, info.Sys().(*syscall.Stat_t).Blocks, int64(100), name)
	}
}

func TestE2BAsItsAdaptersUseIt(t *testing.T) {
	requirePassed(t, newRig(t).python("testdata/adapters.py"))
}
