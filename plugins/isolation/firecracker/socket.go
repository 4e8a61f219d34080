package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
)

// client calls the Firecracker that this process is.
func (p process) client() *vmm.Client { return vmm.New(p.dial) }

// dial reaches into the jail, which only Firecracker has mounted. It follows no
// link there, as a guest that took Firecracker over could point one at the host.
func (p process) dial(ctx context.Context) (net.Conn, error) {
	root := fmt.Sprintf("/proc/%d/root", p.PID)
	socket, err := os.OpenFile(root+jailAPI, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err == nil {
		defer socket.Close()
	} else if _, err := os.Stat(root); errors.Is(err, fs.ErrNotExist) {
		return nil, errEnded // It may still be freeing its memory.
	}
	// Checked afterwards, so that the id was Firecracker's at the time.
	if err := errors.Join(p.check(), err); err != nil {
		return nil, err
	}
	if info, err := socket.Stat(); err != nil || info.Mode().Type() != fs.ModeSocket {
		return nil, errors.New("something else has taken the place of Firecracker's socket")
	}
	return new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d", socket.Fd()))
}

// awaitAPI returns when a new Firecracker takes calls.
func (p process) awaitAPI(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
		conn, err := p.dial(ctx)
		switch {
		case err == nil:
			return true, conn.Close()
		case errors.Is(err, errEnded):
			return false, errEnded
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED):
			return false, nil
		default:
			return false, err
		}
	})
}
