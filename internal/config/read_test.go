package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func load(t *testing.T, text string) (Config, error) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return Read(path)
}

func TestFileSavedOnWindowsReadsLikeACleanOne(t *testing.T) {
	c, err := load(t, "\ufeff\r\nnode:\r\n\r\n  min_free_disk: 2gib\r\n")
	require.NoError(t, err)
	want := Default()
	want.Node.MinFreeDisk = 2 << 30
	require.Equal(t, want, c)
}

func TestBadFileIsRefusedWithItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"node:\n  pool_sise: 2\n":                          "line 2: there is no setting pool_sise",
		"node:\n  min_free_disk: lots\n":                   `line 2: "lots" is not a size`,
		"scheduler:\n  warm_templates: {app: 1}\n":         "must be ORGANISATION/NAME",
		"scheduler:\n  warm_templates: {a/app: 1001}\n":    "must be from 1 to 1000",
		"node:\n  pool_size: -1\n":                         "line 2: node.pool_size",
		"\n\nedge: {listen: 80}\n":                         "line 3: edge.listen must be HOST:PORT",
		"node:\n  guest_timeout: 15\n":                     "line 2: the value is not a time",
		"fleet:\n  join: a:1\n":                            "line 2: the value is not a list",
		"gateway:\n  resolve: [a:1]\n":                     `line 2: "a:1" in gateway.resolve`,
		"scheduler:\n  default_idle: {pause_after: 5ms}\n": "line 2: scheduler.default_idle.pause_after must be at least 1s",
		"node:\n  runtimes: {banned: [e573b80a]}\n":        "must be a whole digest",
		"plugins:\n  s3: {}\n":                             "line 2: plugins.s3 must be named",
		"log_level: info\n---\nlog_level: debug\n":         "line 2: a second document",
		"scheduler:\n  tls: {cert_file: a}\n":              "both cert_file and key_file",
		"scheduler:\n  default_size: {memory: 1.5}\n":      "whole MiB",
	} {
		_, err := load(t, text)
		require.ErrorContains(t, err, want)
	}
}

func TestEnvironmentOverridesFile(t *testing.T) {
	for name, value := range map[string]string{
		"NODE__POOL_SIZE": "7\r", "SCHEDULER__LISTEN": "[::1]:1", "FLEET__JOIN": `["a:1", "b:2"]`, "SCHEDULER__TLS__KEY_FILE": "key # 1",
		"SNAPSHOTTER__STORAGE": "{name: s3, settings: {region: here}}", "SNAPSHOTTER__STORAGE__SETTINGS__SECRET": "a: b # c",
		"SNAPSHOTTER__STORAGE__SETTINGS__PATH_STYLE": "true", "NODE__DRIVERS__GVISOR__DIGITS": `"007"`,
	} {
		t.Setenv(envPrefix+name, value)
	}
	c, err := load(t, "node: {pool_size: 1, drivers: {gvisor: {kept: 1}}}\nscheduler: {tls: {cert_file: cert}}")
	require.NoError(t, err)
	want := Default()
	want.Node.PoolSize, want.Scheduler.Listen, want.Fleet.Join, want.Scheduler.TLS = 7, "[::1]:1", []string{"a:1", "b:2"}, TLS{"cert", "key # 1"}
	want.Snapshotter.Storage = Plugin{"s3", Settings{"region": "here", "secret": "a: b # c", "path_style": true}}
	want.Node.Drivers = map[string]Settings{"gvisor": {"kept": 1, "digits": "007"}}
	require.Equal(t, want, c)
}

func TestErrorNamesInvalidVariable(t *testing.T) {
	for variable, want := range map[string]string{
		"NODE__POOL_SISE=1": "there is no such setting", "NODE__POOL_SIZE__X=1": "there is no such setting", "NODE__POOL_SIZE=-1": "node.pool_size must not be negative",
		"NODE__GUEST_TIMEOUT=soon": "the value is not a time", "FLEET__JOIN=a:1": "the value is not a list",
	} {
		t.Run(variable, func(t *testing.T) {
			name, value, _ := strings.Cut(envPrefix+variable, "=")
			t.Setenv(name, value)
			_, err := load(t, "node: {pool_size: 1}")
			require.ErrorContains(t, err, name+": "+want)
		})
	}
}
