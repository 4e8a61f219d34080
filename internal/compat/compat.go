// Package compat decides whether a snapshot can run on a node.
package compat

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// Host describes a node's isolation driver.
type Host struct {
	Key        map[string]string
	MountsDisk bool
	// Runtimes is nil if the node runs only its installed runtime build.
	Runtimes *nodev1.Runtimes
}

// Check returns an error if a snapshot cannot be restored on host or, with diskOnly, booted there.
func Check(snapshot *nodev1.SnapshotInfo, host Host, diskOnly bool) error {
	if snapshot.GetGuestKernel() && host.MountsDisk {
		return status.Errorf(codes.FailedPrecondition,
			"a guest's own kernel has written the snapshot's disk, so the %s driver must not mount it: use a node that runs virtual machines",
			host.Key["driver"])
	}
	saved := snapshot.GetCompatibility()
	if diskOnly || len(saved) == 0 {
		return nil
	}
	if snapshot.GetRuntimeDigest() == "" || host.Runtimes == nil {
		return compare(saved, host.Key)
	}
	return cmp.Or(compare(saved, host.keyWithRuntimeOf(snapshot)), CheckRuntime(snapshot.GetRuntimeDigest(), host.Runtimes))
}

func compare(saved, key map[string]string) error {
	if maps.Equal(saved, key) {
		return nil
	}
	both := maps.Clone(saved)
	maps.Copy(both, key)
	var differences []string
	for _, name := range slices.Sorted(maps.Keys(both)) {
		if saved[name] != key[name] {
			differences = append(differences, fmt.Sprintf("%s was %q and is %q", name, saved[name], key[name]))
		}
	}
	return status.Errorf(codes.FailedPrecondition,
		"the snapshot's memory does not fit this node (%s): use a node that matches, or boot from its disk alone with --disk-only",
		strings.Join(differences, "; "))
}
