package sandboxnet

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

// RenewLease tells the gateway the new end of an attached sandbox's lease, as an uptime. Call it
// only after the gateway's first answer.
func RenewLease(gateway net.Conn, leaseEnd time.Duration) error {
	return binary.Write(gateway, binary.BigEndian, leaseEnd)
}

// Expired reports whether the sandbox has a lease that has ended.
func (a *Attachment) Expired() bool { return a.leaseEnd != 0 && uptime.Now() >= a.leaseEnd }

// FollowLease applies the node's renewals, and returns when the connection closes or the lease
// ends.
func (a *Attachment) FollowLease(node net.Conn) {
	var renewal [8]byte
	for have := 0; !a.Expired(); {
		if a.leaseEnd != 0 {
			_ = node.SetReadDeadline(time.Now().Add(min(a.leaseEnd-uptime.Now(), leaseCheckEvery)))
		}
		n, err := io.ReadFull(node, renewal[have:])
		if have += n; have == len(renewal) {
			a.leaseEnd, have = max(a.leaseEnd, time.Duration(binary.BigEndian.Uint64(renewal[:]))), 0
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}
