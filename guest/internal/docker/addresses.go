package docker

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fsnotify/fsnotify"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// containerDir returns the directory in which Docker keeps a container's hosts file.
func containerDir(spec *specs.Spec, id string) (string, error) {
	i := slices.IndexFunc(spec.Mounts, func(mount specs.Mount) bool { return isDockers(mount, id) })
	if i < 0 {
		return "", errors.New("a container cannot replace all of /etc/hosts, /etc/hostname and /etc/resolv.conf")
	}
	return filepath.Dir(spec.Mounts[i].Source), nil
}

// assignedAddresses reads a container's addresses from its hosts file. Docker's API does not answer
// while the daemon restarts containers after a boot.
func assignedAddresses(dir string) (addresses []netip.Addr, _ error) {
	name, nameErr := os.ReadFile(filepath.Join(dir, "hostname"))
	hosts, err := os.ReadFile(filepath.Join(dir, "hosts"))
	for line := range strings.Lines(string(hosts)) {
		field, names, _ := strings.Cut(strings.TrimSpace(line), "\t")
		first, _, _ := strings.Cut(names, " ")
		address, _ := netip.ParseAddr(field)
		if address.Is4() && !address.IsLoopback() && strings.HasPrefix(first+".", strings.TrimSpace(string(name))+".") {
			addresses = append(addresses, address)
		}
	}
	return addresses, errors.Join(nameErr, err)
}

// followAddresses makes aliases of the addresses that `docker network connect` gives a running container.
func (n network) followAddresses() error {
	known, err := assignedAddresses(n.Dir)
	if err != nil {
		return err
	}
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return err
	}
	go func() {
		for range watcher.Events {
			current, _ := assignedAddresses(n.Dir)
			for _, address := range current {
				if !slices.Contains(known, address) {
					_ = n.AddAlias(address) // Without it, only connections over the new network fail.
				}
			}
			known = current
		}
	}()
	return watcher.Add(filepath.Join(n.Dir, "hosts"))
}
