package compat

import (
	"maps"
	"regexp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

var validDigest = regexp.MustCompile(`^[0-9a-f]{64}$`)

// CheckRuntime returns an error if a node's policy forbids running the given runtime build.
func CheckRuntime(digest string, policy *nodev1.Runtimes) error {
	const fallback = "boot from the snapshot's disk alone with --disk-only"
	switch {
	case !validDigest.MatchString(digest):
		return status.Errorf(codes.FailedPrecondition, "the snapshot's runtime build %.80q is not a digest: %s", digest, fallback)
	case slices.Contains(policy.GetBanned(), digest):
		return status.Errorf(codes.FailedPrecondition, "the snapshot's memory needs the runtime build %s, which the operator has banned: %s", digest, fallback)
	case !policy.GetTrustsAll() && !slices.Contains(policy.GetTrusted(), digest):
		return status.Errorf(codes.FailedPrecondition,
			"the snapshot's memory needs the runtime build %s, which was never installed on this node: have the operator add it to node.runtimes.trusted, or %s",
			digest, fallback)
	default:
		return nil
	}
}

// keyWithRuntimeOf predicts the host's compatibility key under the snapshot's runtime build. The
// driver makes the final check, by running that build.
func (h Host) keyWithRuntimeOf(snapshot *nodev1.SnapshotInfo) map[string]string {
	key, saved := maps.Clone(h.Key), snapshot.GetCompatibility()
	if len(key) == 0 || key["build"] == saved["build"] {
		return key
	}
	key["build"] = saved["build"]
	if processor := h.Runtimes.GetProcessor(); processor != "" && processor == snapshot.GetProcessor() {
		key["cpu"] = saved["cpu"]
	}
	return key
}
