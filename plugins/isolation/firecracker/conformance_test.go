//go:build firecracker

// These tests need Firecracker and a working KVM: run `make test-firecracker`.

package main

import (
	"cmp"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation/isolationtest"
)

func TestConformance(t *testing.T) {
	file := config.Default()
	require.NoError(t, file.Load(os.Getenv("COPPICE_TEST_CONFIG")))
	scale, err := strconv.ParseFloat(cmp.Or(os.Getenv("COPPICE_TEST_TIMEOUT_SCALE"), "1"), 64)
	require.NoError(t, err)
	isolationtest.Run(t, isolationtest.Config{
		Plugin:       testbed.Bin(t, "coppice-isolation-firecracker"),
		Settings:     file.Node.Drivers["firecracker"],
		Guest:        testbed.Bin(t, "coppice-guest"),
		Disk:         testbed.BaseImage(t),
		TimeoutScale: scale,
	})
}
