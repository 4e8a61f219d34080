package config

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

func toYAML(t *testing.T, c Config) string {
	text, err := yaml.Marshal(c)
	require.NoError(t, err)
	return string(text)
}

// requireRoundTrip checks that the services can read settings as `coppice up` writes them.
func requireRoundTrip(t *testing.T, c Config) {
	again, err := load(t, toYAML(t, c))
	require.NoError(t, err)
	c.Node.Drivers, c.Snapshotter, c.Credentials = again.Node.Drivers, again.Snapshotter, again.Credentials // A plugin's 1.0 comes back as 1.
	require.Equal(t, toYAML(t, c), toYAML(t, again))
}

func FuzzFile(f *testing.F) {
	f.Add("\nnode:\n\n  min_free_disk: 2gib # a comment\n  guest_timeout: 1m\n")
	f.Add("snapshotter:\n  storage: &s {name: s3, settings: {bucket: b, port: 1}}\n  previous_storage: *s\n")
	f.Add("tracing:\n  headers:\n    a: |\n      one\n      two\n---\n")
	f.Add("gateway: {resolve: ['a.test:443=127.0.0.1:1'], allow_networks: [10.0.0.0/8]}\n---\nlog_level: debug")
	f.Fuzz(func(t *testing.T, text string) {
		c, err := load(t, text)
		if err != nil {
			return
		}
		requireRoundTrip(t, c)
		for how, saved := range textfiletest.OnWindows(text) {
			same, err := load(t, string(saved))
			require.NoError(t, err, how)
			require.Equal(t, toYAML(t, c), toYAML(t, same), how)
		}
	})
}

func FuzzEnvironment(f *testing.F) {
	f.Add("NODE__POOL_SIZE", "7")
	f.Add("NODE__MIN_FREE_DISK", "2G")
	f.Add("FLEET__JOIN", `["a:1"]`)
	f.Add("PLUGINS__STORAGE-S3__ENV__A", "b")
	f.Add("SNAPSHOTTER__STORAGE", "{name: s3, settings: {a: 1}}")
	f.Add("SNAPSHOTTER__STORAGE__SETTINGS__SECRET", `"a: b # c"`)
	f.Add("SNAPSHOTTER__STORAGE__SETTINGS__SECRET", `[a`)
	f.Fuzz(func(t *testing.T, name, value string) {
		read := func(value string) (Config, error) {
			c := Default()
			err := c.override([]string{envPrefix + name + "=" + value}, origins{})
			return c, err
		}
		const password = "hunter2"
		if _, err := read(value + password); err != nil && !strings.Contains(name, password) {
			require.NotContains(t, err.Error(), password)
		}
		if c, err := read(value); err == nil && c.Check() == nil {
			same, err := read(value + "\r")
			require.NoError(t, err)
			require.Equal(t, toYAML(t, c), toYAML(t, same))
			requireRoundTrip(t, c)
		}
	})
}
