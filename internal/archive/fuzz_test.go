package archive_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/archive"
)

// describe lists everything in dir, except the tree at skip.
func describe(t *testing.T, dir, skip string) (listing []string) {
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		require.NoError(t, err)
		if path == skip {
			return fs.SkipDir
		}
		info, err := entry.Info()
		require.NoError(t, err)
		require.Zero(t, info.Mode()&^(fs.ModePerm|fs.ModeDir|fs.ModeSymlink|fs.ModeSticky), path)
		detail, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			content, err := os.ReadFile(path)
			require.NoError(t, err)
			detail = string(content)
		}
		listing = append(listing, fmt.Sprintln(strings.TrimPrefix(path, dir), info.Mode(), info.ModTime(), detail))
		return nil
	}))
	return listing
}

// The input has a line for each entry: its type as tar writes it, its name, and its link or
// content. Absolute names begin at the test's directory, so that even a bug stays inside it.
func FuzzUnpack(f *testing.F) {
	f.Add("5 dir\n0 dir/file content\n1 hard dir/file\n2 soft dir\n0 soft/other text\n3 device")
	f.Add("2 link /a/b/c\n0 link/victim changed")
	f.Add("2 link ../victim\n1 hard link\n0 hard changed\n0 link changed")
	f.Add("2 link ..\n5 link/\n1 hard ../victim")
	f.Fuzz(func(t *testing.T, entries string) {
		if strings.Count(entries, "..") > 3 || len(entries) > 1000 {
			return
		}
		top := t.TempDir()
		dir := filepath.Join(top, "a/b/c/target")
		require.NoError(t, os.MkdirAll(dir, 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, "../victim"), []byte("mine"), 0o600))

		var data bytes.Buffer
		w := tar.NewWriter(&data)
		for line := range strings.Lines(entries) {
			words := append(strings.Fields(line), "", "", "")
			for i, word := range words {
				if strings.HasPrefix(word, "/") {
					words[i] = top + word
				}
			}
			header := &tar.Header{Typeflag: line[0], Name: words[1], Linkname: words[2], Size: int64(len(words[2])), Mode: 0o6751}
			if w.WriteHeader(header) == nil {
				_, _ = w.Write([]byte(words[2])) // Only a file takes it.
			}
		}
		_ = w.Close() // Unpack may refuse it.

		before := describe(t, top, dir)
		_ = archive.Unpack(&data, dir) // What it has left counts too.
		require.Equal(t, before, describe(t, top, dir))

		unpacked, again := describe(t, dir, ""), filepath.Join(top, "again")
		data.Reset()
		require.NoError(t, archive.Pack(&data, dir))
		require.NoError(t, archive.Unpack(&data, again))
		require.Equal(t, unpacked, describe(t, again, ""))
	})
}
