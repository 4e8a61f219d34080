// Package isolationtest is the conformance suite for isolation drivers. It acts as the node, with a
// real plugin connection and real sandboxes, so it needs root and btrfs.
package isolationtest

import (
	"cmp"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/testbed"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// Config describes the driver to check.
type Config struct {
	// Plugin is the path of the driver's binary.
	Plugin string
	// Settings are an operator's settings for it.
	Settings map[string]any
	// Guest is the path of coppice-guest.
	Guest string
	// Disk is the path of the base template's image, or of another with python3,
	// sudo and an account named "user". It is only read.
	Disk string
	// TimeoutScale multiplies every timeout, for a driver under emulation.
	// Zero means 1.
	TimeoutScale float64
	// Env is added to the driver's environment, as NAME=VALUE.
	Env []string
	// Cgroup names the control group that the suite makes and removes. The default is random.
	Cgroup string
}

// caseTimeout is much longer than a case takes, so that only a hang exceeds it.
const caseTimeout = 3 * time.Minute

var cases = []struct {
	name string
	run  func(*host)
}{
	{"Describe", testDescribe},
	{"Boot", testBoot},
	{"SymlinkedMountPoints", testSymlinkedMountPoints},
	{"PauseAndResume", testPauseAndResume},
	{"FlushDisk", testFlushDisk},
	{"DiskMark", testDiskMark},
	{"CheckpointAndRestore", testCheckpointAndRestore},
	{"IdleCheckpoint", testIdleCheckpoint},
	{"RestoreElsewhere", testRestoreElsewhere},
	{"PreparedRestore", testPreparedRestore},
	{"CopiedRuntime", testCopiedRuntime},
	{"FailedCheckpoint", testFailedCheckpoint},
	{"UnusualOpenFiles", testUnusualOpenFiles},
	{"ChannelRecreated", testChannelRecreated},
	{"Adoption", testAdoption},
	{"KilledInMidCall", testKilledInMidCall},
	{"Crash", testCrash},
	{"FailedStart", testFailedStart},
}

// Run runs the suite. Each case has a driver and a state directory of its own,
// and ends by checking that nothing has leaked.
func Run(t *testing.T, config Config) {
	s := newSuite(t, config)
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) { c.run(s.newHost(t)) })
	}
}

// Check is Run for a program that is not a test. It hands each case to run, until that returns
// false. Its own error is about setting the suite up and removing it.
func Check(config Config, run func(name string, check func() error) bool) error {
	return record(func(t testbed.T) {
		s := newSuite(t, config)
		for _, c := range cases {
			if !run(c.name, func() error { return record(func(t testbed.T) { c.run(s.newHost(t)) }) }) {
				return
			}
		}
	})
}

type suite struct {
	config    Config
	volume    string
	image     string
	cgroups   *cgroup.Tree
	described *isolationv1.DescribeResponse
}

func newSuite(t testbed.T, config Config) *suite {
	s := &suite{config: config, volume: testbed.Btrfs(t, "20G")}
	s.image = filepath.Join(s.volume, "image")
	testbed.Run(t, "cp", "--sparse=always", "--no-preserve=mode", config.Disk, s.image)
	var err error
	s.cgroups, err = cgroup.Open(cmp.Or(config.Cgroup, "coppice-test-"+newID()))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.cgroups.RemoveTree()) })
	return s
}

func (s *suite) scaled(duration time.Duration) time.Duration {
	return time.Duration(float64(duration) * cmp.Or(s.config.TimeoutScale, 1))
}
