// Package daemon assembles and runs the guest daemon.
package daemon

import (
	"errors"
	"flag"
	"log"
	"net/netip"
	"os"
	"runtime"
	"runtime/debug"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/guest/internal/boot"
	"github.com/coppice/coppice/guest/internal/buildhelper"
	"github.com/coppice/coppice/guest/internal/cgroup"
	"github.com/coppice/coppice/guest/internal/channel"
	"github.com/coppice/coppice/guest/internal/files"
	"github.com/coppice/coppice/guest/internal/machine"
	"github.com/coppice/coppice/guest/internal/process"
	"github.com/coppice/coppice/guest/internal/profile"
	"github.com/coppice/coppice/guest/internal/server"
	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/internal/buildtask"
	"github.com/coppice/coppice/internal/rpc"
)

// heapGoal makes the garbage collector work harder before full buffers can use up the memory
// headroom that the host allows.
const heapGoal = 96 << 20

// The kernel shows the main thread's credentials as the process's, so that thread must never be the
// one that switches to a user's.
func init() { runtime.LockOSThread() }

// Main initialises the sandbox and serves the host. options are added to the gRPC server's.
func Main(options ...grpc.ServerOption) {
	log.SetFlags(0)
	log.SetPrefix("coppice-guest: ")
	target := flag.String("channel", "", "where the host listens: unix:PATH or vsock:PORT")
	var virtual boot.Machine
	flag.StringVar(&virtual.Disk, "disk", "", "in a virtual machine, the device to mount as the root")
	flag.TextVar(&virtual.Address, "address", netip.Prefix{}, "in a virtual machine, its address and prefix length")
	flag.TextVar(&virtual.Gateway, "gateway", netip.Addr{}, "in a virtual machine, its default route")
	task := flag.String(buildtask.Flag, "", "do a builder's task and exit, instead of being the daemon")
	flag.Parse()
	if *task != "" {
		buildhelper.Main(*task)
	}
	log.Fatal(run(*target, virtual, options))
}

func run(target string, virtual boot.Machine, options []grpc.ServerOption) error {
	host, err := channel.New(target)
	if err != nil {
		return err
	}
	if os.Getpid() != 1 {
		return errors.New("this program takes over the machine, and runs only as PID 1 of a sandbox")
	}
	debug.SetMemoryLimit(heapGoal)
	unix.Umask(0o022)
	process.BlockFatalSignals()
	// The daemon mostly waits, and under gVisor waking a second thread costs more than it saves.
	runtime.GOMAXPROCS(1)
	if virtual.Disk != "" {
		if err := virtual.Up(); err != nil {
			return err
		}
	}

	kernel, err := machine.OpenKernel()
	if err != nil {
		return err
	}
	groups, err := cgroup.Mount()
	if err != nil {
		return err
	}
	if err := machine.PrepareNames(); err != nil {
		log.Printf("names may not resolve: %v", err) // A full or damaged disk must still boot.
	}
	files.RecoverUploads()
	if err := profile.Install(); err != nil {
		log.Printf("login shells may lose the session's PATH: %v", err)
	}
	streams := stream.NewPool(stream.DefaultLimits, host.Connected)
	processes, err := process.NewTable(streams, groups)
	if err != nil {
		return err
	}
	grpcServer := rpc.NewServer(append(options, rpc.LargeReads)...)
	server.Register(grpcServer, kernel, processes, streams)

	served := make(chan error)
	go func() { served <- grpcServer.Serve(host) }()
	return <-served
}
