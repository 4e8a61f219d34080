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

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// clientOf returns an API client for the Firecracker process p.
func clientOf(p outlive.Process) *vmm.Client {
	return vmm.New(func(ctx context.Context) (net.Conn, error) { return dial(ctx, p) })
}

// dial connects to the API socket inside the jail, which only Firecracker has mounted. It follows
// no symbolic link, since a guest that has compromised Firecracker could point one at the host.
func dial(ctx context.Context, p outlive.Process) (net.Conn, error) {
	root := fmt.Sprintf("/proc/%d/root", p.PID)
	socket, err := os.OpenFile(root+jailAPI, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err == nil {
		defer socket.Close()
	} else if _, err := os.Stat(root); errors.Is(err, fs.ErrNotExist) {
		return nil, outlive.ErrEnded // It may still be freeing its memory.
	}
	// Check the process after opening, to be sure that the pid was still Firecracker's.
	if err := errors.Join(p.Check(), err); err != nil {
		return nil, err
	}
	if info, err := socket.Stat(); err != nil || info.Mode().Type() != fs.ModeSocket {
		return nil, errors.New("something else has taken the place of Firecracker's socket")
	}
	return new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d", socket.Fd()))
}

// awaitAPI waits until a new Firecracker accepts calls.
func awaitAPI(ctx context.Context, p outlive.Process) error {
	return outlive.Until(ctx, func() (bool, error) {
		conn, err := dial(ctx, p)
		switch {
		case err == nil:
			return true, conn.Close()
		case errors.Is(err, outlive.ErrEnded):
			return false, outlive.ErrEnded
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED):
			return false, nil
		default:
			return false, err
		}
	})
}
