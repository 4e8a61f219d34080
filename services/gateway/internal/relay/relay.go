// Package relay passes bytes between a guest and a host without interpreting them.
package relay

import (
	"context"
	"io"

	"github.com/coppice/coppice/services/gateway/internal/activity"
)

// Copy copies in both directions until both have ended, one fails or ctx ends, and then closes the
// connections. The guest's data is read from fromGuest.
func Copy(ctx context.Context, stream *activity.Transfer, guest io.WriteCloser, fromGuest io.Reader, host io.ReadWriteCloser) {
	fromGuest, fromHost := stream.TrackStream(fromGuest, host)
	results := make(chan error, 2)
	go func() { results <- copyOneWay(host, fromGuest) }()
	go func() { results <- copyOneWay(guest, fromHost) }()
	var err error
	for ended := 0; ended < 2 && err == nil; ended++ {
		select {
		case err = <-results:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	for _, conn := range []io.Closer{guest, host} {
		if tcp, ok := conn.(interface{ Abort() }); ok && err != nil {
			tcp.Abort()
		}
		_ = conn.Close()
	}
}

func copyOneWay(to io.WriteCloser, from io.Reader) error {
	if _, err := io.Copy(to, from); err != nil {
		return err
	}
	if half, ok := to.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return to.Close()
}
