package saveable

import (
	"cmp"
	"errors"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
)

// bridge is what is needed to create one again. A restore drops all bridges, and Docker cannot start
// a container on a network that has lost its own.
type bridge struct {
	attrs     netlink.LinkAttrs
	addresses []netlink.Addr
}

func listBridges() (bridges []bridge) {
	links, _ := netlink.LinkList()
	for _, link := range links {
		if link.Type() == "bridge" {
			addresses, _ := netlink.AddrList(link, netlink.FAMILY_V4)
			bridges = append(bridges, bridge{*link.Attrs(), addresses})
		}
	}
	slices.SortFunc(bridges, func(a, b bridge) int { return cmp.Compare(a.attrs.Index, b.attrs.Index) })
	return bridges
}

// Repair creates the bridges of the last checkpoint again, if all are gone.
func (c *Checker) Repair() (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.bridges) > 0 && len(listBridges()) == 0 {
		for _, b := range c.bridges {
			err = errors.Join(err, b.create())
		}
	}
	c.bridges = nil
	return err
}

// create gives the bridge its old index, by which Docker deletes it. gVisor counts indexes up from
// the restore and takes no request for one.
func (b bridge) create() error {
	link := &netlink.Bridge{}
	for {
		link.LinkAttrs = netlink.LinkAttrs{Name: b.attrs.Name, MTU: b.attrs.MTU, TxQLen: -1}
		if err := netlink.LinkAdd(link); err != nil {
			return err
		}
		if link.Index >= b.attrs.Index {
			break
		}
		if err := netlink.LinkDel(link); err != nil {
			return err
		}
	}
	var err error
	for _, address := range b.addresses {
		err = errors.Join(err, netlink.AddrAdd(link, &netlink.Addr{IPNet: address.IPNet}))
	}
	if b.attrs.Flags&net.FlagUp != 0 {
		err = errors.Join(err, netlink.LinkSetUp(link))
	}
	return err
}
