// Package compat decides whether a snapshot can run on a node.
package compat

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// Host is what matters of a node's isolation driver.
type Host struct {
	Key        map[string]string
	MountsDisk bool
}

// Check says why a snapshot cannot be restored on host, or with diskOnly booted.
func Check(snapshot *nodev1.SnapshotInfo, host Host, diskOnly bool) error {
	if snapshot.GetGuestKernel() && host.MountsDisk {
		return status.Errorf(codes.FailedPrecondition,
			"a guest's own kernel has written the snapshot's disk, so the %s driver must not mount it: use a node that runs virtual machines",
			host.Key["driver"])
	}
	saved := snapshot.GetCompatibility()
	if diskOnly || len(saved) == 0 || maps.Equal(saved, host.Key) {
		return nil
	}
	both := maps.Clone(saved)
	maps.Copy(both, host.Key)
	var differences []string
	for _, name := range slices.Sorted(maps.Keys(both)) {
		if saved[name] != host.Key[name] {
			differences = append(differences, fmt.Sprintf("%s was %q and is %q", name, saved[name], host.Key[name]))
		}
	}
	return status.Errorf(codes.FailedPrecondition,
		"the snapshot's memory does not fit this node (%s): use a node that matches, or boot from its disk alone with --disk-only",
		strings.Join(differences, "; "))
}
