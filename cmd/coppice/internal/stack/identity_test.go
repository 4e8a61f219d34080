package stack

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/internal/config"
)

// Whatever stack.json says, only the node runs as root.
func FuzzIdentity(f *testing.F) {
	f.Add(`{"version": 1, "first_id": 1879048192, "api_key": "a", "platform_key": "b", "member": {"node": "n"}}`)
	f.Add(`{"version": 1, "first_id": 4294967295, "api_key": "a", "platform_key": "b"}`)
	f.Fuzz(func(t *testing.T, text string) {
		ids, err := ParseIdentity([]byte(text), "stack.json")
		if err != nil {
			return
		}
		for _, v := range Services {
			require.Equal(t, v == Node, uint32(ids.User(v)) == 0, v.Name)
			require.NotContains(t, []uint32{0, math.MaxUint32}, uint32(ids.SocketGroup(v)), v.Name)
		}
		written, err := json.Marshal(ids)
		require.NoError(t, err)
		again, err := ParseIdentity(written, "stack.json")
		require.NoError(t, err)
		require.Equal(t, ids, again)
	})
}

// Containers must be started as the right users, so these files repeat the ids.
func TestComposeAndTheManualHaveEachServicesIDs(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile("../../../../" + path)
		require.NoError(t, err)
		return string(text)
	}
	var compose struct {
		Services map[string]struct {
			User   string
			Groups []string `yaml:"group_add"`
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(read("deploy/compose/compose.yaml")), &compose))
	ids := Identity{FirstID: 2000000000}
	require.Equal(t, 2, strings.Count(read("deploy/compose/entrypoints/coppice"), fmt.Sprint("--first-id ", ids.FirstID)), "for control and for a node")
	for _, v := range []*Service{Credentials, Snapshotter, Scheduler, Gateway, Edge} {
		user := new(Stack).Process(v, ids, config.Default()).User
		var groups, offsets []string
		for _, group := range user.Groups {
			groups, offsets = append(groups, fmt.Sprint(group)), append(offsets, fmt.Sprint(" N+", int(group)-ids.FirstID))
		}
		require.Equal(t, fmt.Sprint(user.Uid, ":", user.Gid), compose.Services[v.Name].User)
		require.ElementsMatch(t, groups, compose.Services[v.Name].Groups, v.Name)
		require.Contains(t, read("docs/services.md"), fmt.Sprintf("| %s | N+%d |%s |", v.Name, v.number, strings.Join(offsets, ",")))
	}
}
