package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/coppice/coppice/internal/uptime"
)

// leaseCheckEvery bounds how late the end of a lease is noticed after the host has slept.
const leaseCheckEvery = 500 * time.Millisecond

// Renew tells the gateway the uptime at which an attached sandbox's lease now ends. It
// must not come before the gateway's first answer.
func Renew(gateway net.Conn, leaseEnd time.Duration) error {
	return binary.Write(gateway, binary.BigEndian, leaseEnd)
}

// Expired reports whether the sandbox has a lease that has ended.
func (w *Wire) Expired() bool { return w.leaseEnd != 0 && uptime.Now() >= w.leaseEnd }

// Hold takes in the node's renewals, and returns when its connection or the lease ends.
func (w *Wire) Hold(node net.Conn) {
	var renewal [8]byte
	for have := 0; !w.Expired(); {
		if w.leaseEnd != 0 {
			_ = node.SetReadDeadline(time.Now().Add(min(w.leaseEnd-uptime.Now(), leaseCheckEvery)))
		}
		n, err := io.ReadFull(node, renewal[have:])
		if have += n; have == len(renewal) {
			w.leaseEnd, have = max(w.leaseEnd, time.Duration(binary.BigEndian.Uint64(renewal[:]))), 0
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}
