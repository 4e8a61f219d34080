package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func TestProcessorLimit(t *testing.T) {
	check := func(cpus uint32) error {
		return checkStart(&isolationv1.StartRequest{
			Resources: &isolationv1.Resources{Cpus: cpus, MemoryBytes: 1 << 30}, CgroupDirs: []string{"/group"},
			DiskPath: "/disk", ChannelPath: "/channel", GuestPath: "/guest", Network: &isolationv1.Network{NamespacePath: "/net"},
		})
	}
	assert.NoError(t, check(32))
	assert.ErrorContains(t, check(33), "1 to 32 processors")
}
