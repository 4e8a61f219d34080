package isolation

import (
	"path/filepath"
	"regexp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

var validID = regexp.MustCompile(`^[a-z0-9]{20}$`)

// CheckSandboxID returns the contract's error if id is not a valid sandbox id.
func CheckSandboxID(id string) error {
	if !validID.MatchString(id) {
		return status.Errorf(codes.InvalidArgument, "the sandbox id %.40q is not 20 lower-case letters and digits", id)
	}
	return nil
}

// CheckStart returns the contract's error if a request lacks a field that every driver needs.
func CheckStart(req *isolationv1.StartRequest) error {
	if req.GetResources().GetCpus() == 0 || req.GetResources().GetMemoryBytes() == 0 {
		return status.Error(codes.InvalidArgument, "a sandbox needs at least one processor and some memory")
	}
	if len(req.GetCgroupDirs()) == 0 {
		return status.Error(codes.InvalidArgument, "a sandbox needs a control group of its own")
	}
	paths := map[string][]string{
		"disk_path":              {req.GetDiskPath()},
		"channel_path":           {req.GetChannelPath()},
		"network.namespace_path": {req.GetNetwork().GetNamespacePath()},
		"cgroup_dirs":            req.GetCgroupDirs(),
	}
	if dir := req.GetCheckpointDir(); dir != "" {
		paths["checkpoint_dir"] = []string{dir}
	} else {
		paths["guest_path"] = []string{req.GetGuestPath()}
	}
	if dir := req.GetRuntimeDir(); dir != "" {
		paths["runtime_dir"] = []string{dir}
	}
	for field, values := range paths {
		if slices.ContainsFunc(values, func(path string) bool { return !filepath.IsAbs(path) }) {
			return status.Errorf(codes.InvalidArgument, "%s needs an absolute path, not %q", field, values)
		}
	}
	return nil
}
