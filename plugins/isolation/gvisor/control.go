package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

// control is a connection to a sentry's JSON control socket. Calling it directly avoids starting a
// runsc process. Any release takes the calls with trivial arguments. Those of save change between
// releases, so it is only for knownVersion.
type control struct{ *net.UnixConn }

const (
	// knownVersion is the version that scripts/build-gvisor builds.
	knownVersion = "v0.0.0-20261203234649-79e94b173005"
	// maxReply bounds what is read from the sentry. The error of a failed save has stacks in it.
	maxReply = 1 << 20
	// runtimeRunning is the sentry's number for a container that has started.
	runtimeRunning = 2
	// acceptTimeout is how long a sentry may take to answer a new connection.
	acceptTimeout = 20 * time.Second
)

// controls keeps a connection open to each sentry. Accepting a new one needs a descriptor, and a
// running guest could use them all up.
type controls struct{ idle sync.Map }

// use runs calls on a sandbox's connection. The caller must hold the sandbox's lock.
func (c *controls) use(ctx context.Context, s sandbox, calls func(*control) error) error {
	conn, err := c.take(ctx, s)
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, conn.interrupt)
	err = calls(conn)
	if stop() && err == nil {
		c.idle.Store(s.id, conn)
	} else {
		// A reply may still be on its way.
		_ = conn.Close()
	}
	return err
}

func (c *controls) take(ctx context.Context, s sandbox) (conn *control, err error) {
	if kept, ok := c.idle.LoadAndDelete(s.id); ok {
		return kept.(*control), nil
	}
	sentry, err := s.sentry()
	if err != nil {
		return nil, err
	}
	err = descriptorTable{sentry}.withReserve(func() error {
		conn, err = s.connect(ctx)
		return err
	})
	return conn, err
}

func (c *controls) close(s sandbox) {
	if kept, ok := c.idle.LoadAndDelete(s.id); ok {
		_ = kept.(*control).Close()
	}
}

// connect returns a connection on which the sentry has answered once. By then it has also processed
// any request that a killed plugin left queued.
func (s sandbox) connect(ctx context.Context) (*control, error) {
	conn, err := s.dial()
	if err != nil {
		return nil, err
	}
	waiting, cancel := context.WithTimeout(ctx, acceptTimeout)
	defer cancel()
	stop := context.AfterFunc(waiting, conn.interrupt)
	_, err = conn.started(s.id)
	if !stop() {
		err = cmp.Or(ctx.Err(), status.Errorf(codes.FailedPrecondition,
			"gVisor has not answered for %v, so the session's memory cannot be paused or saved: a disk snapshot still works", acceptTimeout))
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (s sandbox) dial() (*control, error) {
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
	return &control{conn}, nil
}

func (c *control) interrupt() { _ = c.SetDeadline(time.Now()) }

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

// save makes the sentry write a checkpoint to the descriptors of the imageFiles.
func (c *control) save(files []int) error {
	const request = `{"method":"containerManager.Checkpoint","arg":{"Resume":true,"metadata":{"compression":"none"},` +
		`"have_pages_file":true,"app_mf_exclude_committed_zero_pages":true,"graph_engine":true}}`
	if _, _, err := c.WriteMsgUnix([]byte(request), syscall.UnixRights(files...), nil); err != nil {
		return err
	}
	return c.readReply(nil)
}

// dropCachedFiles makes the sentry close the root filesystem's files that the guest is not using.
func (c *control) dropCachedFiles(id string) error {
	if _, err := fmt.Fprintf(c, `{"method":"containerManager.DrainDentryCache","arg":{"ContainerID":%q,"Path":"/"}}`, id); err != nil {
		return err
	}
	return c.readReply(nil)
}

// collectGarbage makes the sentry start returning unused memory to the host.
func (c *control) collectGarbage() error {
	// Pooled buffers survive one collection.
	for range 2 {
		if _, err := io.WriteString(c, `{"method":"Usage.Reduce","arg":{}}`); err != nil {
			return err
		}
		if err := c.readReply(nil); err != nil {
			return err
		}
	}
	return nil
}
