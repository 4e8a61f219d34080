package preset_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/cmd/coppice/internal/preset"
	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestEveryPresetNamesExactHosts(t *testing.T) {
	require.Subset(t, preset.Names(), []string{"github", "pypi", "npm", "debian", "openai", "anthropic", "gemini"})
	for _, name := range preset.Names() {
		rules, err := preset.Rules(name)
		require.NoError(t, err)
		require.NotEmpty(t, rules, name)
		for _, rule := range rules {
			require.Regexp(t, `^[a-z0-9-]+(\.[a-z0-9-]+)+$`, rule.GetHost())
		}
	}
}

func TestBindings(t *testing.T) {
	bindings, err := preset.Bindings("GitHub")
	require.NoError(t, err)
	require.True(t, slices.ContainsFunc(bindings, (*coppicev1.Binding).GetBasicAuth), "git needs Basic authentication")

	_, err = preset.Bindings("debian")
	require.ErrorContains(t, err, "--allow @debian")
	_, err = preset.Rules("gthub")
	require.ErrorContains(t, err, "github, ")
}

func TestTheShippedPolicyKnowsTheRegistries(t *testing.T) {
	compiled, err := policy.Compile(t.Context(), policy.Shipped()["@package-registries"])
	require.NoError(t, err)
	for name, service := range preset.All() {
		for _, host := range service.Hosts {
			downloads := slices.Contains([]string{"crates", "debian", "go", "npm", "pypi"}, name) && !strings.HasPrefix(host.Name, "upload.")
			assert.Equal(t, downloads, policy.Allows(compiled.Decide(t.Context(), map[string]any{"action": "lookup", "host": host.Name})), host.Name)
		}
	}
}
