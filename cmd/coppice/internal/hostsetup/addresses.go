package hostsetup

import (
	"errors"
	"fmt"
	"net"
	"strconv"
	"syscall"

	"github.com/coppice/coppice/internal/config"
)

// firstUnprivilegedPort is the lowest port that a user other than root may listen on.
const firstUnprivilegedPort = 1024

const (
	// edgePortOffset leaves the two ports after the API's free for a fleet.
	edgePortOffset = 3
	// DefaultEdgeAddress is the edge's address when the API has its default one.
	DefaultEdgeAddress = "127.0.0.1:7423"
)

// ResolveAddresses checks that the stack's listen addresses are free, and replaces each port 0
// with a free port.
func ResolveAddresses(conf *config.Config) (err error) {
	if conf.Fleet.Joined() {
		conf.Fleet.NodeListen, err = freeAddress("--listen", conf.Fleet.NodeListen)
		return err
	}
	if err := resolveEdgeAddress(&conf.Edge, conf.Scheduler.Listen); err != nil {
		return err
	}
	if conf.Scheduler.Listen, err = freeAddress("--listen", conf.Scheduler.Listen); err == nil && conf.Fleet.Listen != "" {
		conf.Fleet.Listen, err = freeAddress("--fleet", conf.Fleet.Listen)
	}
	return err
}

// resolveEdgeAddress puts an edge that has no configured address on loopback, near the API's
// port if that is free.
func resolveEdgeAddress(conf *config.Edge, api string) (err error) {
	if conf.Listen != "" {
		conf.Listen, err = freeAddress("--edge-listen", conf.Listen)
		return err
	}
	_, port, _ := net.SplitHostPort(api)
	if number, _ := strconv.Atoi(port); number != 0 {
		if conf.Listen, err = freeAddress("", fmt.Sprint("127.0.0.1:", number+edgePortOffset)); err == nil {
			return nil
		}
	}
	conf.Listen, err = freeAddress("--edge-listen", "127.0.0.1:0")
	return err
}

func freeAddress(flag, address string) (string, error) {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return "", fmt.Errorf("%q is not an address to listen on: use HOST:PORT, such as 127.0.0.1:7420", address)
	}
	listener, err := net.Listen("tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return "", fmt.Errorf("%s is already in use: stop what listens there, or pass %s with another port (0 picks a free one)", address, flag)
	}
	if err != nil {
		return "", fmt.Errorf("%w: pass %s with an address of this machine", err, flag)
	}
	defer listener.Close()
	port := listener.Addr().(*net.TCPAddr).Port
	if port < firstUnprivilegedPort {
		return "", fmt.Errorf("the service does not run as root, so it cannot have port %d: pass %s with one from %d up", port, flag, firstUnprivilegedPort)
	}
	return net.JoinHostPort(host, strconv.Itoa(port)), nil
}
