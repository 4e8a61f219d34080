package stack

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/volume"
	"github.com/coppice/coppice/internal/config"
)

// firstOpenPort is the lowest port that needs no privilege.
const firstOpenPort = 1024

// options are the flags that say what kind of stack to run.
type options struct {
	listen, isolation, configFile string
	volumeSize                    volumeSize
	resolve, caFiles              []string
	fleet, token, nodeID, edge    string
	join                          []string
	restart                       bool
}

func (o *options) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", "", "the API's `HOST:PORT`, or with --join the node's; port 0 picks a free one (default "+config.Default().Scheduler.Listen+")")
	flags.StringVar(&o.edge, "edge-listen", "", "the `HOST:PORT` for sessions' ports, E2B's API and MCP (default the API's port plus 3, on loopback)")
	flags.StringVar(&o.fleet, "fleet", "", "run only the control plane, and serve nodes at `HOST:PORT`")
	flags.StringSliceVar(&o.join, "join", nil, "run only a node, of the fleet whose control hosts are at `HOST:PORT,...`")
	flags.StringVar(&o.token, "token", "", "the `token` to join with, needed once (default $COPPICE_JOIN_TOKEN)")
	flags.StringVar(&o.nodeID, "node-id", "", "the node's `id` (default the host's name in a fleet)")
	flags.StringVar(&o.isolation, "isolation", "", "the isolation `driver`: auto, firecracker or gvisor (default auto)")
	flags.StringVar(&o.configFile, "config", "", "a YAML `file` of settings")
	flags.StringArrayVar(&o.resolve, "egress-resolve", nil, "send a name's traffic to an internal address, as `NAME:PORT=IP:PORT` (repeatable)")
	flags.StringArrayVar(&o.caFiles, "egress-ca", nil, "trust the authority in this PEM `file` for upstream hosts (repeatable)")
	flags.Var(&o.volumeSize, "volume-size", "make or grow the btrfs file to this size (default 80% of the free space)")
}

// settings returns the defaults, under the file, under the environment, under the flags.
func (o options) settings() (config.Config, error) {
	conf, err := config.Read(o.configFile)
	if err != nil {
		return conf, err
	}
	if len(o.join) > 0 {
		conf.Fleet.Join = o.join
	}
	conf.Fleet.Listen, conf.Node.ID = cmp.Or(o.fleet, conf.Fleet.Listen), cmp.Or(o.nodeID, conf.Node.ID)
	if conf.Fleet.Joined() {
		conf.Fleet.NodeListen = cmp.Or(o.listen, conf.Fleet.NodeListen)
	} else if conf.Scheduler.Listen = cmp.Or(o.listen, conf.Scheduler.Listen); o.token != "" {
		return conf, errors.New("--token needs --join, with the address of the fleet")
	}
	conf.Edge.Listen = cmp.Or(o.edge, conf.Edge.Listen)
	conf.Node.Isolation = cmp.Or(o.isolation, conf.Node.Isolation)
	conf.Gateway.Resolve = append(conf.Gateway.Resolve, o.resolve...)
	conf.Gateway.CAFiles = append(conf.Gateway.CAFiles, o.caFiles...)
	// The services do not run in the caller's directory.
	for _, path := range []*string{&conf.PluginDir, &conf.Node.GuestPath, &conf.Node.BaseImage} {
		if *path == "" {
			continue
		}
		if *path, err = filepath.Abs(*path); err != nil {
			return conf, err
		}
	}
	return conf, conf.Check()
}

// claimAddresses checks the addresses that the stack will listen at, and fills in their ports.
func claimAddresses(conf *config.Config) (err error) {
	if conf.Fleet.Joined() {
		conf.Fleet.NodeListen, err = freeAddress("--listen", conf.Fleet.NodeListen)
		return err
	}
	if err := claimEdgeAddress(&conf.Edge, conf.Scheduler.Listen); err != nil {
		return err
	}
	if conf.Scheduler.Listen, err = freeAddress("--listen", conf.Scheduler.Listen); err == nil && conf.Fleet.Listen != "" {
		conf.Fleet.Listen, err = freeAddress("--fleet", conf.Fleet.Listen)
	}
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
	if port < firstOpenPort {
		return "", fmt.Errorf("the service does not run as root, so it cannot have port %d: pass %s with one from %d up", port, flag, firstOpenPort)
	}
	return net.JoinHostPort(host, strconv.Itoa(port)), nil
}

// volumeSize is a flag's value, in bytes.
type volumeSize int64

func (*volumeSize) Type() string     { return "size" }
func (v *volumeSize) String() string { return strconv.FormatInt(int64(*v), 10) }

func (v *volumeSize) Set(text string) error {
	size, err := units.RAMInBytes(text)
	if err != nil || size < volume.MinSize {
		return fmt.Errorf("use a size of at least %s, such as 100GiB", units.BytesSize(volume.MinSize))
	}
	*v = volumeSize(size)
	return nil
}
