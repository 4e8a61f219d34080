// Package discovery tells gRPC where the schedulers are: at fixed addresses, or at
// those in a file that an orchestrator keeps current.
package discovery

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc/resolver"

	"github.com/coppice/coppice/internal/textfile"
)

const (
	// Scheme begins the target of a connection that has a Resolver.
	Scheme = "coppice"

	rereadEvery = time.Second
	maxFileSize = 64 << 10
)

// File returns the path of an entry that is file:PATH, with an absolute path.
func File(entry string) (path string, is bool) {
	path, is = strings.CutPrefix(entry, "file:")
	return path, is && filepath.IsAbs(path)
}

// Resolver is for grpc.WithResolvers.
type Resolver struct {
	// Entries are HOST:PORT.
	Entries []string
	// FollowFiles lets an entry be file:PATH, for a file of addresses with white space
	// between. It is not for an address that another host has sent.
	FollowFiles bool
	// VerifyHosts has each server's certificate checked for its own address, and not
	// for the connection's target.
	VerifyHosts bool
}

// Scheme implements resolver.Builder.
func (Resolver) Scheme() string { return Scheme }

// Build implements resolver.Builder.
func (r Resolver) Build(_ resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	ctx, stop := context.WithCancel(context.Background())
	go r.follow(ctx, conn)
	return follower{stop}, nil
}

// follow keeps to the last addresses while a file is missing or empty, so that an outage
// of the orchestrator is not one of Coppice.
func (r Resolver) follow(ctx context.Context, conn resolver.ClientConn) {
	for last := ""; ; {
		state, changeable, err := r.read()
		if now := fmt.Sprint(state.Addresses); err == nil && now != last {
			last, _ = now, conn.UpdateState(state)
		} else if err != nil && last == "" {
			conn.ReportError(err)
		}
		if !changeable {
			return
		}
		select {
		case <-time.After(rereadEvery):
		case <-ctx.Done():
			return
		}
	}
}

func (r Resolver) read() (state resolver.State, changeable bool, err error) {
	for _, entry := range r.Entries {
		addresses := []string{entry}
		if path, is := File(entry); is && r.FollowFiles {
			changeable = true
			addresses, err = readFile(path)
		}
		for _, address := range addresses {
			found := resolver.Address{Addr: address}
			if r.VerifyHosts {
				found.ServerName = address
			}
			state.Addresses = append(state.Addresses, found)
		}
	}
	if len(state.Addresses) > 0 {
		err = nil
	}
	return state, changeable, err
}

func readFile(path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	addresses := strings.Fields(string(textfile.Decode(text)))
	switch {
	case err != nil:
		return nil, err
	case len(text) > maxFileSize:
		return nil, fmt.Errorf("%s is over %d bytes long", path, maxFileSize)
	case len(addresses) == 0:
		return nil, fmt.Errorf("%s names no scheduler", path)
	}
	for i, address := range addresses {
		// The word is not quoted, since the wrong file may hold a secret.
		if host, port, _ := net.SplitHostPort(address); host == "" || port == "" {
			return nil, fmt.Errorf("word %d of %s is not HOST:PORT", i+1, path)
		}
	}
	return addresses, nil
}

type follower struct{ stop context.CancelFunc }

func (follower) ResolveNow(resolver.ResolveNowOptions) {}
func (f follower) Close()                              { f.stop() }
