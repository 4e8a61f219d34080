package docker

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/coppice/coppice/guest/internal/sharednet"
	"github.com/coppice/coppice/internal/guestnet"
)

// The files that are added to a bundle.
const networkFile, resolverFile = "network.json", "resolv.conf"

// network describes the network that a container has, or shares with another.
type network struct {
	sharednet.Interface
	// Container is the id of the container that has it, and Dir has that container's hosts file.
	Container, Dir string
	// Upstream is the name server that Docker chose.
	Upstream netip.Addr
}

// shareNetwork moves a container from its own network namespace to the sandbox's. Docker still assigns
// its addresses. One with no network keeps its namespace, so that nothing can get out.
func (b bundle) shareNetwork(spec *specs.Spec, buildStep bool) error {
	i := slices.IndexFunc(spec.Linux.Namespaces, isNetwork)
	switch {
	case i < 0:
		return nil
	case spec.Linux.Namespaces[i].Path != "":
		return b.joinNetwork(spec, spec.Linux.Namespaces[i].Path)
	case spec.Hooks == nil || !slices.ContainsFunc(*prestartHooks(spec), isNetworkHook):
		return nil
	case buildStep:
		removeNamespace(spec) // A step needs no address, and is faster with no tracer.
		return nil
	}
	id := filepath.Base(string(b))
	dir, err := containerDir(spec, id)
	if err != nil {
		return err
	}
	addresses, err := assignedAddresses(dir)
	if err != nil || len(addresses) == 0 {
		return err
	}
	removeNamespace(spec)
	shared, device, err := sharednet.NewInterface(addresses, b.path("ports"))
	if err != nil {
		return err
	}
	defer device.Close()
	own := network{Interface: shared, Container: id, Dir: dir}
	if own.Upstream, err = b.replaceResolver(spec, own); err != nil {
		return err
	}
	if err := save(b.path(networkFile), own); err != nil {
		return err
	}
	return b.startTracer(device)
}

func isNetwork(namespace specs.LinuxNamespace) bool { return namespace.Type == specs.NetworkNamespace }

// isNetworkHook recognises the hook by which Docker configures a namespace.
func isNetworkHook(hook specs.Hook) bool { return slices.Contains(hook.Args, "libnetwork-setkey") }

func prestartHooks(spec *specs.Spec) *[]specs.Hook {
	return &spec.Hooks.Prestart //nolint:staticcheck // Docker still uses them.
}

func removeNamespace(spec *specs.Spec) {
	spec.Linux.Namespaces = slices.DeleteFunc(spec.Linux.Namespaces, isNetwork)
	*prestartHooks(spec) = slices.DeleteFunc(*prestartHooks(spec), isNetworkHook)
	maps.DeleteFunc(spec.Linux.Sysctl, func(name, _ string) bool { return strings.HasPrefix(name, "net.") })
}

// isDockers reports whether a mount is one of the files that Docker writes for a container.
func isDockers(mount specs.Mount, id string) bool {
	return filepath.Base(filepath.Dir(mount.Source)) == id
}

// joinNetwork handles --network container:NAME, for which Docker names /proc/PID/ns/net.
func (b bundle) joinNetwork(spec *specs.Spec, namespace string) error {
	// The other container's control group is named by its id, as its bundle is.
	group, _ := os.ReadFile(path.Join(namespace, "../../cgroup"))
	other := bundle(filepath.Join(string(b), "..", path.Base(strings.TrimSpace(string(group)))))
	var joined network
	if err := load(other.path(networkFile), &joined); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	_, err := b.replaceResolver(spec, joined)
	if err := errors.Join(err, save(b.path(networkFile), joined)); err != nil {
		return err
	}
	return b.startTracer(nil)
}

// traceIfShared has this thread traced, if the container is.
func (b bundle) traceIfShared() error {
	if _, err := os.Stat(b.path(networkFile)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return b.startTracer(nil)
}

// replaceResolver puts the network's name server in the container's resolv.conf, unless the user has
// supplied that file. It returns the server that was there.
func (b bundle) replaceResolver(spec *specs.Spec, n network) (upstream netip.Addr, _ error) {
	i := slices.IndexFunc(spec.Mounts, func(mount specs.Mount) bool {
		return mount.Destination == "/etc/resolv.conf" && isDockers(mount, n.Container)
	})
	if i < 0 {
		return guestnet.Gateway.Addr(), nil
	}
	original, err := os.ReadFile(spec.Mounts[i].Source)
	text := fmt.Sprintln("nameserver", n.NameServer().Addr())
	for line := range strings.Lines(string(original)) {
		if server, found := strings.CutPrefix(line, "nameserver"); found {
			address, _ := netip.ParseAddr(strings.TrimSpace(server))
			upstream = cmp.Or(upstream, address)
		} else if !strings.HasPrefix(line, "#") {
			text += line
		}
	}
	spec.Mounts[i].Source = b.path(resolverFile)
	return cmp.Or(upstream, guestnet.Gateway.Addr()), errors.Join(err, os.WriteFile(b.path(resolverFile), []byte(text), 0o644))
}
