//go:build firecracker

package main

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// TestJail looks at a real stack's Firecrackers from the host.
func TestJail(t *testing.T) {
	s, err := stack.Start(stack.Options{Settings: map[string]any{"node.pool_size": 0}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	coppice := func(args ...string) string {
		output, err := s.Coppice(t.Context(), args...)
		require.NoError(t, err)
		return output
	}
	// find returns what a pattern's group matches in a file of a session's Firecracker.
	find := func(session, file, pattern string) string {
		sandboxes, err := s.SandboxesOf(session)
		require.NoError(t, err)
		require.Len(t, sandboxes, 1)
		require.NotEmpty(t, sandboxes[0].PIDs)
		content, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", sandboxes[0].PIDs[0], file))
		require.NoError(t, err)
		match := regexp.MustCompile(pattern).FindStringSubmatch(string(content))
		require.NotNil(t, match, "%s in %s", pattern, content)
		return match[1]
	}
	number := func(text string) int {
		value, err := strconv.Atoi(text)
		require.NoError(t, err)
		return value
	}

	forks := strings.Fields(coppice("fork", "-n", "2", coppice("create")))
	require.Len(t, forks, 2)
	var users, files []string
	for _, fork := range forks {
		users = append(users, find(fork, "status", `Uid:\t(\d+)`))
		files = append(files, find(fork, "maps", `rw-p \w+ (\S+ \d+) +`+jailRestoredMemory))
		assert.Equal(t, "ro", find(fork, "mountinfo", jailRestoredMemory+` (r[ow])`))
		assert.Zero(t, number(find(fork, "status", `CapEff:\t(\w+)`)))
	}
	assert.GreaterOrEqual(t, number(users[0]), defaultFirstUID)
	assert.NotEqual(t, users[0], users[1], "users")
	assert.Equal(t, files[0], files[1], "the device and inode of the memory")

	const filledMiB = 64
	ownMiB := func() int { return number(find(forks[0], "status", `RssAnon:\s+(\d+)`)) >> 10 }
	assert.Less(t, ownMiB(), 128, "memory is loaded lazily")
	coppice("exec", forks[0], "--", "dd", "if=/dev/zero", "of=/dev/shm/filled", "bs=1M", fmt.Sprint("count=", filledMiB))
	full := ownMiB()
	coppice("exec", forks[0], "--", "rm", "/dev/shm/filled")
	assert.NoError(t, stack.Eventually(t.Context(), 30*time.Second, func() error {
		if now := ownMiB(); now > full-filledMiB/2 {
			return fmt.Errorf("the host got only %d MiB back", full-now)
		}
		return nil
	}))
}
