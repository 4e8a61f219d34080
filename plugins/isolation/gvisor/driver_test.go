package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func TestHealthNamesTheSetting(t *testing.T) {
	for settings, want := range map[string]struct {
		health isolationv1.Health
		advice string
	}{
		`{"runsc": "/missing/runsc"}`: {isolationv1.Health_HEALTH_UNSUPPORTED, "`runsc`"},
		`{"runsc": "/bin/true"}`:      {isolationv1.Health_HEALTH_UNSUPPORTED, "gvisor-bin"},
		`{"runsc": "` + testbed.Bin(t, "runsc") + `", "platform": "none"}`: {isolationv1.Health_HEALTH_BROKEN, "`platform`"},
	} {
		d := &driver{}
		require.NoError(t, d.Configure(t.Context(), isolation.Setup{StateDir: t.TempDir(), SettingsJSON: []byte(settings)}))
		described, err := d.Describe(t.Context(), nil)
		require.NoError(t, err)
		assert.Equal(t, want.health, described.GetHealth(), settings)
		assert.Contains(t, described.GetReason(), want.advice)
	}
}

func TestGuestStoreSharesAndPrunes(t *testing.T) {
	store, dir := &guestStore{dir: t.TempDir()}, t.TempDir()
	link := func(name, content string) os.FileInfo {
		source, target := filepath.Join(dir, name+".source"), filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(source, []byte(content), 0o600))
		require.NoError(t, store.link(source, target))
		info, err := os.Stat(target)
		require.NoError(t, err)
		return info
	}
	assert.True(t, os.SameFile(link("a", "first"), link("b", "first")))
	assert.EqualValues(t, 0o555, link("c", "second").Mode())
	require.NoError(t, os.Remove(filepath.Join(dir, "c")))
	link("d", "third")
	kept, err := os.ReadDir(store.dir)
	require.NoError(t, err)
	assert.Len(t, kept, 2)
}

func TestFreeMemoryInVersion2(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "memory.stat"), []byte("anon 100\nfile 700\nshmem 200\nanon_thp 50\n"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "memory.max"), []byte("max\n"), 0o600))
	_, limited := freeMemory(dir)
	assert.False(t, limited)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "memory.max"), []byte("1000\n"), 0o600))
	room, limited := freeMemory(dir)
	assert.True(t, limited)
	assert.EqualValues(t, 700, room)
}
