package docker

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/sharednet"
)

const tracerName = "container-network"

// startTracer starts a process that traces this thread, and so runc and the container. Given the
// container's device, it also keeps that and answers DNS queries and pings, until the container ends.
func (b bundle) startTracer(device *os.File) error {
	cmd := exec.Command(ownProgram, "-network", b.path(networkFile), "-thread", strconv.Itoa(unix.Gettid()))
	cmd.Args[0], cmd.Dir, cmd.SysProcAttr = tracerName, "/", &syscall.SysProcAttr{Setsid: true}
	if device != nil {
		cmd.Args, cmd.ExtraFiles = append(cmd.Args, "-serve"), []*os.File{device}
	}
	output, err := cmd.StderrPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	// It closes its standard error once it is attached.
	if failure, err := io.ReadAll(output); err != nil || len(failure) > 0 {
		return errors.Join(err, fmt.Errorf("set up the container's network: %s", failure))
	}
	return sharednet.TrapSocketCalls()
}

func runTracer(args []string) error {
	flags := flag.NewFlagSet(tracerName, flag.ExitOnError)
	path, thread, serve := flags.String("network", "", ""), flags.Int("thread", 0, ""), flags.Bool("serve", false, "")
	var n network
	if err := errors.Join(flags.Parse(args), load(*path, &n)); err != nil {
		return err
	}
	engine, external := new(engine), false
	n.IsInternal = func() bool {
		if !external {
			all, _ := engine.containers(n.Container)
			external = all[n.Container].external
		}
		return !external
	}
	if *serve {
		conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(n.NameServer()))
		if err := errors.Join(err, n.AnswerPings(), n.followAddresses()); err != nil {
			return err
		}
		go nameServer{n, engine}.serve(conn)
	}
	// Standard output is /dev/null.
	return n.Trace(*thread, func() { _ = unix.Dup2(unix.Stdout, unix.Stderr) })
}
