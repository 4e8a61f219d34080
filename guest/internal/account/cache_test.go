package account

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCacheFollowsTheFiles(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	c := &cache{passwd: filepath.Join(dir, "passwd"), group: filepath.Join(dir, "group"), now: func() time.Time { return now }}
	write := func(path, text string) { require.NoError(t, os.WriteFile(path, []byte(text), 0o600)) }
	groups := func() []uint32 {
		ann, _ := c.load().Lookup("ann")
		return ann.Groups
	}
	write(c.passwd, "ann:x:1:1")
	write(c.group, "staff:x:50:ann")
	assert.Equal(t, []uint32{1, 50}, groups())
	assert.Nil(t, c.last.Load(), "files that have just changed are not cached")

	now = now.Add(time.Hour)
	assert.Same(t, &c.load().users[0], &c.load().users[0])
	write(c.group, "staff:x:500:ann")
	assert.Equal(t, []uint32{1, 500}, groups())
	write(c.passwd+".new", "ann:x:1:2")
	require.NoError(t, os.Rename(c.passwd+".new", c.passwd))
	assert.Equal(t, []uint32{2, 500}, groups())
	require.NoError(t, os.Remove(c.passwd))
	assert.Empty(t, groups())
}
