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
}

func (o *options) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", "", "the API's `HOST:PORT`; port 0 picks a free one (default "+config.Default().Scheduler.Listen+")")
	flags.StringVar(&o.isolation, "isolation", "", "the isolation `driver`: auto, firecracker or gvisor (default auto)")
	flags.StringVar(&o.configFile, "config", "", "a YAML `file` of settings")
	flags.StringArrayVar(&o.resolve, "egress-resolve", nil, "send a name's traffic to an internal address, as `NAME:PORT=IP:PORT` (repeatable)")
	flags.StringArrayVar(&o.caFiles, "egress-ca", nil, "trust the authority in this PEM `file` for upstream hosts (repeatable)")
	flags.Var(&o.volumeSize, "volume-size", "make or grow the btrfs file to this size (default 80% of the free space)")
}

// settings returns the defaults, under the file, under the flags.
func (o options) settings() (config.Config, error) {
	conf := config.Default()
	if o.configFile != "" {
		if err := conf.Load(o.configFile); err != nil {
			return conf, err
		}
	}
	conf.Scheduler.Listen = cmp.Or(o.listen, conf.Scheduler.Listen)
	conf.Node.Isolation = cmp.Or(o.isolation, conf.Node.Isolation)
	conf.Gateway.Resolve = append(conf.Gateway.Resolve, o.resolve...)
	conf.Gateway.CAFiles = append(conf.Gateway.CAFiles, o.caFiles...)
	// The services do not run in the caller's directory.
	for _, path := range []*string{&conf.PluginDir, &conf.Node.GuestPath, &conf.Node.BaseImage} {
		if *path == "" {
			continue
		}
		var err error
		if *path, err = filepath.Abs(*path); err != nil {
			return conf, err
		}
	}
	return conf, nil
}

// freeAddress checks that the API can listen at address, and fills in its port.
func freeAddress(address string) (string, error) {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return "", fmt.Errorf("%q is not an address to listen on: use HOST:PORT, such as 127.0.0.1:7420", address)
	}
	listener, err := net.Listen("tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return "", fmt.Errorf("%s is already in use: stop what listens there, or pass --listen with another port (0 picks a free one)", address)
	}
	if err != nil {
		return "", fmt.Errorf("%w: pass --listen with an address of this machine", err)
	}
	defer listener.Close()
	port := listener.Addr().(*net.TCPAddr).Port
	if port < firstOpenPort {
		return "", fmt.Errorf("the API does not run as root, so it cannot have port %d: pass --listen with one from %d up", port, firstOpenPort)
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
