package main

import (
	"testing"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation/isolationtest"
)

func TestConformance(t *testing.T) {
	isolationtest.Run(t, isolationtest.Config{
		Plugin: testbed.Bin(t, "coppice-isolation-gvisor"),
		Guest:  testbed.Bin(t, "coppice-guest"),
		Disk:   testbed.BaseImage(t),
	})
}
