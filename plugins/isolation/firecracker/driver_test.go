package main

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func newDriver(t *testing.T, settings map[string]any) (*driver, error) {
	encoded, err := json.Marshal(settings)
	require.NoError(t, err)
	d := &driver{}
	return d, d.Configure(t.Context(), isolation.Setup{StateDir: t.TempDir(), SettingsJSON: encoded})
}

func kernelSettings(t *testing.T) map[string]any {
	kernel := testbed.Bin(t, "guest-kernel/vmlinux")
	return map[string]any{"kernel": kernel, "kernel_modules": filepath.Join(filepath.Dir(kernel), "modules")}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for name, value := range map[string]any{"first_uid": 0, "probe_timeout": "0s", "firecraker": "typo"} {
		_, err := newDriver(t, map[string]any{name: value})
		assert.Equal(t, codes.InvalidArgument, status.Code(err), name)
		assert.ErrorContains(t, err, name)
	}
}

func TestHealthSaysWhatToDo(t *testing.T) {
	file := func(content string, mode os.FileMode) string {
		path := filepath.Join(t.TempDir(), "file")
		require.NoError(t, os.WriteFile(path, []byte(content), mode))
		require.NoError(t, os.Chmod(path, mode))
		return path
	}
	version := func(number string) string { return file("#!/bin/sh\necho Firecracker v"+number, 0o755) }
	for _, c := range []struct {
		setting string
		value   any
		health  isolationv1.Health
		advice  string
	}{
		{"firecracker", "/missing", isolationv1.Health_HEALTH_UNSUPPORTED, "setting `firecracker`"},
		{"jailer", "/missing", isolationv1.Health_HEALTH_UNSUPPORTED, "setting `jailer`"},
		{"firecracker", "/bin/true", isolationv1.Health_HEALTH_BROKEN, "does not report its version"},
		{"firecracker", version("1.14.0"), isolationv1.Health_HEALTH_BROKEN, "needs v1.15"},
		{"firecracker", version("1.16.1"), isolationv1.Health_HEALTH_BROKEN, "after a pause"},
		{"kernel", "/missing", isolationv1.Health_HEALTH_BROKEN, "setting `kernel`"},
		{"kernel", file("MZ", 0o644), isolationv1.Health_HEALTH_BROKEN, "uncompressed " + kernelFormat},
		{"kernel", file("", 0o600), isolationv1.Health_HEALTH_BROKEN, "chmod a+r"},
		{"extra_modules", []string{"absent"}, isolationv1.Health_HEALTH_BROKEN, `no module "absent"`},
	} {
		settings := kernelSettings(t)
		maps.Copy(settings, map[string]any{"firecracker": version("1.15.1"), "jailer": "/bin/false"})
		settings[c.setting] = c.value
		d, err := newDriver(t, settings)
		require.NoError(t, err)
		described, err := d.Describe(t.Context(), nil)
		require.NoError(t, err)
		assert.Equal(t, c.health, described.GetHealth(), c.advice)
		assert.Contains(t, described.GetReason(), c.advice)
	}
}

func TestConsoleIsBoundedAndEndsAtAPanic(t *testing.T) {
	var all consoles
	console, err := all.open("a")
	require.NoError(t, err)
	defer all.close("a")
	_, err = console.WriteString("the cause\xff\nKernel panic - not syncing\n")
	require.NoError(t, err)
	_, err = console.Write(bytes.Repeat([]byte("dump\n"), consoleSize))
	require.Error(t, err)
	assert.Equal(t, "the cause\nKernel panic - not syncing", all.exitMessage("a"))
}
