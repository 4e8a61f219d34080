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
	// Scheme is the scheme of gRPC targets that use Resolver.
	Scheme = "coppice"

	rereadEvery = time.Second
	maxFileSize = 64 << 10
)

// File returns the path in an entry of the form file:PATH, where PATH is absolute.
func File(entry string) (path string, is bool) {
	path, is = strings.CutPrefix(entry, "file:")
	return path, is && filepath.IsAbs(path)
}

// Resolver is a gRPC name resolver, for use with grpc.WithResolvers.
type Resolver struct {
	// Entries are HOST:PORT.
	Entries []string
	// FollowFiles allows entries of the form file:PATH, where the file lists addresses separated by
	// white space. Never set it for entries received from another host.
	FollowFiles bool
	// VerifyHosts checks each server's certificate against that server's address, instead of the
	// connection's target.
	VerifyHosts bool
}

// Scheme implements resolver.Builder.
func (Resolver) Scheme() string { return Scheme }

// Build implements resolver.Builder.
func (r Resolver) Build(_ resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	ctx, stop := context.WithCancel(context.Background())
	go r.watch(ctx, conn)
	return watcher{stop}, nil
}

// watch sends gRPC the addresses as they change. It keeps the last ones while a file is missing or
// empty, so that Coppice survives an outage of the orchestrator.
func (r Resolver) watch(ctx context.Context, conn resolver.ClientConn) {
	for last := ""; ; {
		state, hasFile, err := r.read()
		if now := fmt.Sprint(state.Addresses); err == nil && now != last {
			last, _ = now, conn.UpdateState(state)
		} else if err != nil && last == "" {
			conn.ReportError(err)
		}
		if !hasFile {
			return
		}
		select {
		case <-time.After(rereadEvery):
		case <-ctx.Done():
			return
		}
	}
}

func (r Resolver) read() (state resolver.State, hasFile bool, err error) {
	for _, entry := range r.Entries {
		addresses := []string{entry}
		if path, is := File(entry); is && r.FollowFiles {
			hasFile = true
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
	return state, hasFile, err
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
		// Do not quote the word: if the path is wrong, the file may hold a secret.
		if host, port, _ := net.SplitHostPort(address); host == "" || port == "" {
			return nil, fmt.Errorf("word %d of %s is not HOST:PORT", i+1, path)
		}
	}
	return addresses, nil
}

type watcher struct{ stop context.CancelFunc }

func (watcher) ResolveNow(resolver.ResolveNowOptions) {}
func (f watcher) Close()                              { f.stop() }
