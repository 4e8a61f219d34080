package sharednet

import (
	"net/netip"
	"os"
	"path/filepath"
)

// aliasDir has a symbolic link for each address that Docker has given a container, but that is not
// on its interface. The link's target is the address on which the container's servers listen.
const aliasDir = "/run/docker/aliases"

// AddAlias makes connections to an address lead to this container.
func (i Interface) AddAlias(address netip.Addr) error {
	RemoveAlias(address)
	if err := os.MkdirAll(aliasDir, 0o755); err != nil {
		return err
	}
	return os.Symlink(i.Address.String(), aliasPath(address))
}

// RemoveAlias undoes AddAlias, if that was done.
func RemoveAlias(address netip.Addr) { _ = os.Remove(aliasPath(address)) }

// ResolveAlias returns the address that an alias stands for.
func ResolveAlias(address netip.Addr) (server netip.Addr, isAlias bool) {
	target, _ := os.Readlink(aliasPath(address))
	server, err := netip.ParseAddr(target)
	return server, err == nil
}

func aliasPath(address netip.Addr) string { return filepath.Join(aliasDir, address.String()) }
