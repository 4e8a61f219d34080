package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// control is a connection to a sentry's control socket, which speaks JSON. A call
// on it saves starting a runsc process. Only calls whose arguments are trivial
// are made this way, since the others change between releases.
type control struct {
	*net.UnixConn
	stopWatching func() bool
}

const (
	// maxReply bounds what is read from the sentry.
	maxReply = 64 << 10
	// runtimeRunning is the sentry's number for a container that has started.
	runtimeRunning = 2
)

func (s sandbox) dial(ctx context.Context) (*control, error) {
	dir, err := os.Open(s.dir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	// The socket's real path may be too long for an address.
	address := &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/runsc-%s.sock", dir.Fd(), s.id)}
	conn, err := net.DialUnix("unix", nil, address)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil, outlive.ErrEnded
	}
	if err != nil {
		return nil, fmt.Errorf("reach the sandbox's control socket: %w", err)
	}
	return &control{conn, context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })}, nil
}

func (c *control) close() {
	c.stopWatching()
	_ = c.Close()
}

func (c *control) readReply(result any) error {
	reply := struct {
		Success bool   `json:"success"`
		Err     string `json:"err"`
		Result  any    `json:"result"`
	}{Result: result}
	if err := json.NewDecoder(io.LimitReader(c, maxReply)).Decode(&reply); err != nil {
		return fmt.Errorf("read the sandbox's reply: %w", err)
	}
	if !reply.Success {
		return errors.New(reply.Err)
	}
	return nil
}

// started reports whether the guest daemon has been started and has not ended.
func (c *control) started(id string) (bool, error) {
	if _, err := fmt.Fprintf(c, `{"method":"containerManager.ContainerRuntimeState","arg":%q}`, id); err != nil {
		return false, err
	}
	var state int
	err := c.readReply(&state)
	return state == runtimeRunning, err
}
