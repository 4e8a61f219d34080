package cli

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type files map[string]string

func (all files) write(t *testing.T, dir string) {
	for name, content := range all {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(content), 0o700))
	}
}

func readFiles(t *testing.T, dir string) files {
	all := files{}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(filepath.Join(dir, name))
		all[name] = string(content)
		return err
	}))
	return all
}

func TestCopyPlacesThingsAsCpDoes(t *testing.T) {
	for _, test := range []struct {
		from, to string
		added    files
	}{
		{"a:b", "new", files{"new": "1"}},
		{"a:b", "there", files{"there/a:b": "1"}},
		{"a:b", "there/old", files{"there/old": "1"}},
		{"dir", "new", files{"new/sub/x": "2"}},
		{"dir/", "there", files{"there/dir/sub/x": "2"}},
		{"dir/.", "there", files{"there/sub/x": "2"}},
		{"dir", "there/old", nil},
		{"missing", "new", nil},
	} {
		for _, upload := range []bool{true, false} {
			f := newFake(t)
			line, source, target := "cp ./"+test.from+" s1:"+test.to, f.cwd, f.home
			if !upload {
				line, source, target = "cp s1:"+test.from+" "+test.to, f.home, f.cwd
			}
			files{"a:b": "1", "dir/sub/x": "2"}.write(t, source)
			want := files{"there/old": "0", "there/sub/kept": "0"}
			want.write(t, target)
			got := f.run(line)
			assert.Equal(t, test.added != nil, got.code == 0, "%s: %s", line, got.stderr)
			for name, content := range test.added {
				want[name] = content
				info, err := os.Stat(filepath.Join(target, name))
				require.NoError(t, err, line)
				assert.EqualValues(t, 0o700, info.Mode(), line)
			}
			assert.Equal(t, want, readFiles(t, target), line)
		}
	}
}

func TestCopyStreamsAndSessions(t *testing.T) {
	f := newFake(t)
	assert.Equal(t, 0, f.run("cp - s1:dir/file").code)
	assert.Equal(t, 0, f.run("cp s1:dir s2:copy").code)
	assert.Equal(t, "input", f.run("cp s2:copy/file -").stdout)
	assert.Contains(t, f.run("cp - s1:dir").stderr, "has no name")
}

func TestUnfinishedDownloadChangesNothing(t *testing.T) {
	f := newFake(t)
	files{"dir/x": "new"}.write(t, f.home)
	before := files{"dir/x": "old"}
	before.write(t, f.cwd)
	for _, paths := range []string{"dir/x dir/x", "dir .", "dir other"} {
		assert.Contains(t, f.run("cp breaks:"+paths).stderr, "rolled back")
		await[*coppicev1.ReadFileRequest](f)

		cmd := f.command("cp hangs:" + paths)
		require.NoError(t, cmd.Start())
		await[*coppicev1.ReadFileRequest](f)
		require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
		assert.Equal(t, 130, wait(cmd))
		assert.Equal(t, before, readFiles(t, f.cwd), paths)
	}
}

func TestDownloadFollowsNoLinkFromAnEarlierOne(t *testing.T) {
	f, outside := newFake(t), t.TempDir()
	files{"file": "safe"}.write(t, outside)
	files{"file": "new", "dir/file": "new"}.write(t, f.home)
	require.NoError(t, os.Symlink(outside, filepath.Join(f.cwd, "dir")))
	require.NoError(t, os.Symlink(filepath.Join(outside, "file"), filepath.Join(f.cwd, "file")))
	assert.Equal(t, 1, f.run("cp s1:file file").code)
	assert.Equal(t, 0, f.run("cp s1:file .").code)
	assert.Equal(t, 1, f.run("cp s1:dir .").code)
	assert.Equal(t, 1, f.run("cp s1:. .").code)
	assert.Equal(t, files{"file": "safe"}, readFiles(t, outside))
}
