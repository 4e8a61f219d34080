package outlive

import (
	"context"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestProcessIdentity(t *testing.T) {
	cmd := exec.Command("sleep", "600")
	require.NoError(t, cmd.Start())
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	live, err := Find(cmd.Process.Pid)
	require.NoError(t, err)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorContains(t, live.Wait(cancelled), "canceled")

	for _, earlier := range []Process{{live.PID, "1", live.BootID}, {live.PID, live.StartTime, "another boot"}} {
		require.ErrorIs(t, earlier.Check(), ErrEnded, "a reused id")
	}

	require.NoError(t, cmd.Process.Kill())
	require.NoError(t, live.Wait(t.Context()))
	require.ErrorIs(t, live.Check(), ErrEnded, "a zombie")
}
