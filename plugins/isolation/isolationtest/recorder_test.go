package isolationtest

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

func TestRecordKeepsEveryFailureAndRunsEveryCleanup(t *testing.T) {
	var ran []string
	err := record(func(t testbed.T) {
		t.Cleanup(func() { ran = append(ran, "first cleanup") })
		t.Cleanup(func() {
			ran = append(ran, "second cleanup")
			require.NoError(t, errors.New("still mounted"))
		})
		assert.True(t, false, "the guest's memory")
		require.NoError(t, errors.New("no\nsandbox"))
		ran = append(ran, "after a requirement failed")
	})
	assert.Equal(t, []string{"second cleanup", "first cleanup"}, ran)
	require.Error(t, err)
	assert.Regexp(t, `^recorder_test.go:\d+: Should be true Messages: the guest's memory\n`+
		`recorder_test.go:\d+: no sandbox\nrecorder_test.go:\d+: still mounted$`, err.Error())

	assert.NoError(t, record(func(t testbed.T) { assert.True(t, true) }))
}
