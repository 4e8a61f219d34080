package archive_test

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/archive"
	"github.com/coppice/coppice/internal/testbed"
)

func list(t *testing.T, dir string) string {
	return testbed.Run(t, "sh", "-c", `cd "$0"; find . ! -type p -printf '%p %y %m %n %l %T@\n' | sort; cat b`, dir)
}

func build(t *testing.T, headers ...*tar.Header) *bytes.Buffer {
	var data bytes.Buffer
	w := tar.NewWriter(&data)
	for _, header := range headers {
		require.NoError(t, w.WriteHeader(header))
	}
	require.NoError(t, w.Close())
	return &data
}

func TestRoundTrip(t *testing.T) {
	from, to := t.TempDir(), filepath.Join(t.TempDir(), "new")
	testbed.Run(t, "sh", "-ec", `cd "$0"; mkdir empty ro; seq 99 >ro/a; ln ro/a b; ln -s /nowhere c; mkfifo d; touch "$(printf '\377')"; chmod 555 ro`, from)
	var data bytes.Buffer
	require.NoError(t, archive.Pack(&data, from))
	require.NoError(t, archive.Unpack(&data, to))
	require.Equal(t, list(t, from), list(t, to))
}

func TestNothingOutsideIsTouched(t *testing.T) {
	outside := t.TempDir()
	victim := filepath.Join(outside, "b")
	require.NoError(t, os.WriteFile(victim, []byte("mine"), 0o600))
	before := list(t, outside)
	link := &tar.Header{Typeflag: tar.TypeSymlink, Name: "link", Linkname: outside}
	for name, headers := range map[string][]*tar.Header{
		"parent":            {{Name: "../b"}},
		"absolute":          {{Name: victim}},
		"long":              {{Name: strings.Repeat("a/", 3000) + "a"}},
		"through link":      {link, {Name: "link/b"}},
		"hard link":         {{Typeflag: tar.TypeLink, Name: "hard", Linkname: "../b"}},
		"hard through link": {link, {Typeflag: tar.TypeLink, Name: "hard", Linkname: "link/b"}},
	} {
		require.ErrorIs(t, archive.Unpack(build(t, headers...), t.TempDir()), archive.ErrInvalid, name)
	}
	require.NoError(t, archive.Unpack(build(t,
		link, &tar.Header{Typeflag: tar.TypeDir, Name: "link/", Mode: 0o777},
		&tar.Header{Typeflag: tar.TypeSymlink, Name: "file", Linkname: victim}, &tar.Header{Name: "file"},
	), t.TempDir()))
	require.Equal(t, before, list(t, outside))
}

func TestSetIDBitsAndDevicesAreDropped(t *testing.T) {
	dir := testbed.Dir(t)
	require.NoError(t, archive.Unpack(build(t,
		&tar.Header{Typeflag: tar.TypeDir, Name: "./", Mode: 0o777},
		&tar.Header{Typeflag: tar.TypeChar, Name: "device"},
		&tar.Header{Name: "program", Mode: 0o6755},
	), dir))
	require.NoFileExists(t, filepath.Join(dir, "device"))
	for name, mode := range map[string]fs.FileMode{".": fs.ModeDir | 0o700, "program": 0o755} {
		info, err := os.Stat(filepath.Join(dir, name))
		require.NoError(t, err)
		require.Equal(t, mode, info.Mode())
	}
}
