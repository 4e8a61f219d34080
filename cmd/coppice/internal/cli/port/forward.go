// Package port holds `port-forward`, which makes a session's ports reachable from this machine.
package port

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// forwardChunk is large because each write to a session is a round trip.
const forwardChunk = 256 << 10

// Command returns `port-forward`.
func Command() *cobra.Command {
	var address string
	cmd := &cobra.Command{
		Use: "port-forward ID [LOCAL:]PORT...", Short: "Reach a session's ports from this machine", Args: command.Args(2, command.Unlimited),
		Long: "Listen here, and pass each connection to a port in the session, waking it if it sleeps.\n" +
			"Prints each address that it listens on, and runs until interrupted. A LOCAL of 0 picks a free port.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			host, err := netip.ParseAddr(address)
			if err != nil {
				return fmt.Errorf("--address takes an IP address, not %q", address)
			}
			found, err := c.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: args[0]})
			if err != nil {
				return err
			}
			ctx, stop := command.Interruptible(ctx)
			defer stop()
			forwards, ctx := errgroup.WithContext(ctx)
			for _, spec := range args[1:] {
				local, remote, err := parsePorts(spec)
				if err != nil {
					return err
				}
				listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(host, local)))
				if err != nil {
					return fmt.Errorf("%w: name another local port, as in 0:%d", err, remote)
				}
				if err := output.PrintLine(listener.Addr().String()); err != nil {
					return err
				}
				forwards.Go(func() error { return forward(ctx, c, listener, found.GetSession().GetId(), remote) })
			}
			return forwards.Wait()
		}),
	}
	cmd.Flags().StringVar(&address, "address", "127.0.0.1", "the `IP` to listen on; whoever reaches it needs no key")
	return cmd
}

func parsePorts(spec string) (local, remote uint16, _ error) {
	first, second, both := strings.Cut(spec, ":")
	if !both {
		second = first
	}
	here, hereErr := strconv.ParseUint(cmp.Or(first, "0"), 10, 16)
	there, thereErr := strconv.ParseUint(second, 10, 16)
	if hereErr != nil || thereErr != nil || there == 0 {
		return 0, 0, fmt.Errorf("%q is not PORT or LOCAL:PORT, with ports up to 65535", spec)
	}
	return uint16(here), uint16(there), nil
}

// forward serves a listener until ctx ends, and then closes its connections.
func forward(ctx context.Context, c *client.Client, listener *net.TCPListener, session string, port uint16) error {
	connections, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	connections.Go(func() error {
		for {
			local, err := listener.AcceptTCP()
			if err != nil {
				return cmp.Or(context.Cause(ctx), err)
			}
			connections.Go(func() error {
				defer local.Close()
				if err := splice(ctx, c, local, session, port); err != nil {
					// Reset the connection, so that a truncated response is not taken for a complete one.
					_ = local.SetLinger(0)
					if !isLocal(err) && ctx.Err() == nil {
						output.Warn("port %d: %v", port, err)
					}
				}
				return nil
			})
		}
	})
	return connections.Wait()
}

// isLocal reports whether the local side closed the connection, which needs no warning.
func isLocal(err error) bool {
	_, socket := errors.AsType[*net.OpError](err)
	return socket || errors.Is(err, net.ErrClosed)
}

type halfCloser interface {
	io.Writer
	CloseWrite() error
}

// splice copies in both directions until both have ended, or until reading from the session
// fails.
func splice(ctx context.Context, c *client.Client, local *net.TCPConn, session string, port uint16) error {
	remote, err := c.Dial(ctx, session, port)
	if err != nil {
		return err
	}
	defer remote.Close()
	defer context.AfterFunc(ctx, func() { _ = remote.Close() })()
	copyTo := func(to halfCloser, from io.Reader) error {
		// The wrappers hide ReadFrom and WriteTo, which would ignore the buffer.
		if _, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, forwardChunk)); err != nil {
			return err
		}
		return to.CloseWrite()
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		// A server that stops reading may still have an answer on its way.
		if isLocal(copyTo(remote, local)) {
			_ = remote.Close()
		}
	}()
	if err := copyTo(local, remote); err != nil {
		return err
	}
	select {
	case <-sent:
	case <-ctx.Done():
	}
	return nil
}
