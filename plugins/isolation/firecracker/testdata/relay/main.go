// Command relay replaces the host's end of vsock, which QEMU supports only with a host kernel
// module. It runs as init, forks a child that relays the daemon's connection to a serial port, and
// then execs the daemon.
package main

import (
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const port = 52

func main() {
	if os.Getpid() == 1 {
		must(os.Mkdir("/devices", 0o755))
		must(unix.Mount("devtmpfs", "/devices", "devtmpfs", 0, ""))
		child := exec.Command("/relay")
		child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
		must(child.Start())
		must(unix.Exec("/init", os.Args, nil))
	}
	// The daemon loads the drivers.
	serial := eventually(func() (*os.File, error) {
		ports, _ := filepath.Glob("/devices/vport*p1")
		return os.OpenFile(strings.Join(ports, ""), os.O_RDWR, 0)
	})
	// While this module is loaded, connections to the host are not looped back.
	eventually(func() (any, error) { return nil, unix.DeleteModule("vmw_vsock_virtio_transport", 0) })
	listener := eventually(func() (int, error) { return unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0) })
	must(unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: port}))
	must(unix.Listen(listener, 1))
	daemon := eventually(func() (*os.File, error) {
		fd, _, err := unix.Accept(listener)
		return os.NewFile(uintptr(fd), "vsock"), err
	})
	go func() { _, _ = io.Copy(struct{ io.Writer }{daemon}, struct{ io.Reader }{serial}) }()
	_, err := io.Copy(struct{ io.Writer }{serial}, struct{ io.Reader }{daemon})
	must(err)
}

func eventually[Result any](try func() (Result, error)) Result {
	for {
		if result, err := try(); err == nil {
			return result
		}
		time.Sleep(50 * time.Millisecond)
	}
}

func must(err error) {
	if err != nil {
		log.Fatal("relay: ", err)
	}
}
