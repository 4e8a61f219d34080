package keyservice

import (
	"bufio"
	"context"
	"crypto/rand"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/coppice/coppice/internal/upstream"
)

const (
	// maxConnectionTime is longer than any call. Each connection carries one call.
	maxConnectionTime = time.Minute
	maxAddressLine    = 512
)

// relay dials for a plugin, so that the address guard sees each of its connections,
// those of redirects too. See vault.Foreign.
type relay struct {
	listener net.Listener
	stop     context.CancelFunc
	// dialError is why the last dial failed.
	dialError atomic.Value
}

func startRelay(dialer *upstream.Dialer) (*relay, error) {
	// An abstract socket leaves no file behind. Other users of this host can connect to it, but it reaches
	// nothing that they could not dial themselves.
	listener, err := net.Listen("unix", "@coppice-"+rand.Text())
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	r := &relay{listener: listener, stop: stop}
	go func() {
		for ctx.Err() == nil {
			if plugin, err := listener.Accept(); err == nil {
				go r.serve(ctx, dialer, plugin)
			} else {
				time.Sleep(100 * time.Millisecond)
			}
		}
	}()
	return r, nil
}

func (r *relay) serve(ctx context.Context, dialer *upstream.Dialer, plugin net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, maxConnectionTime)
	defer cancel()
	context.AfterFunc(ctx, func() { plugin.Close() })
	line, err := bufio.NewReaderSize(plugin, maxAddressLine).ReadSlice('\n')
	if err != nil {
		return
	}
	server, err := dialer.Dial(ctx, strings.ToLower(strings.TrimSpace(string(line))))
	if err != nil {
		r.dialError.Store(upstream.DescribeError(err))
		return
	}
	r.dialError.Store("")
	context.AfterFunc(ctx, func() { server.Close() })
	if _, err := plugin.Write([]byte{0}); err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, plugin)
		cancel()
	}()
	_, _ = io.Copy(plugin, server)
}

func (r *relay) lastDialError() string {
	why, _ := r.dialError.Load().(string)
	return why
}

func (r *relay) close() {
	r.stop()
	r.listener.Close()
}
