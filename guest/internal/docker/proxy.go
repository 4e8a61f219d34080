package docker

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/coppice/coppice/guest/internal/sharednet"
)

const proxyName = "docker-proxy"

// runProxy publishes a port, with the flags and the report of Docker's own proxy. Docker ends it with
// a signal.
func runProxy(args []string) error {
	flags := flag.NewFlagSet(proxyName, flag.ExitOnError)
	var public, container netip.Addr
	flags.TextVar(&public, "host-ip", public, "")
	flags.TextVar(&container, "container-ip", container, "")
	protocol, publicPort, containerPort := flags.String("proto", "tcp", ""), flags.Uint("host-port", 0, ""), flags.Uint("container-port", 0, "")
	_ = flags.Parse(args) // It exits on an error.

	status := os.NewFile(3, "status")
	// A daemon that starts after a boot publishes its dead containers' ports again. If they had no
	// network namespace, it would then never release them.
	err := errors.New("the container has ended")
	if _, running := sharednet.FindContainer(container); running || networksAreLoaded() {
		err = sharednet.Publish(*protocol, netip.AddrPortFrom(public, uint16(*publicPort)), netip.AddrPortFrom(container, uint16(*containerPort)))
	}
	if err != nil {
		fmt.Fprintf(status, "1\n%v", err)
		return err
	}
	fmt.Fprintln(status, "0")
	_ = status.Close()
	select {}
}

// networksAreLoaded reports whether Docker listens for its hook, which it does once it has loaded its
// networks.
func networksAreLoaded() bool {
	sockets, _ := filepath.Glob(stateDir + "/libnetwork/*.sock")
	listening, _ := os.ReadFile("/proc/net/unix")
	return slices.ContainsFunc(sockets, func(path string) bool { return bytes.Contains(listening, []byte(path)) })
}
