// Package mitmproxy runs the proxy that the gateway is compared with.
package mitmproxy

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
)

// Proxy is a running mitmdump that puts the token into every request.
type Proxy struct {
	Address, CAFile string
	Stop            func()
}

// Start uses reverse mode, which like the gateway needs no proxy setting in
// the client, and in which mitmproxy looks up no name and dials only the server.
func Start(ctx context.Context, server *site.Site, token, dir string) (*Proxy, error) {
	cmd := exec.CommandContext(ctx, filepath.Join(stack.Checkout(), ".tools", "python", "mitmproxy", "bin", "mitmdump"),
		"--quiet", "--mode", "reverse:https://"+server.Address, "--listen-host", "127.0.0.1", "--listen-port", "0",
		"--scripts", filepath.Join(stack.Checkout(), "bench", "set_header.py"),
		"--set", "confdir="+dir, "--set", "onboarding=false", "--set", "keep_host_header=true",
		"--set", "ssl_verify_upstream_trusted_ca="+server.CAFile)
	cmd.Env, cmd.Stderr = append(os.Environ(), "TOKEN="+token, "PYTHONDONTWRITEBYTECODE=1"), os.Stderr
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("%w: `make bench` installs mitmproxy", err)
	}
	m := &Proxy{CAFile: filepath.Join(dir, "mitmproxy-ca-cert.pem"), Stop: func() { _, _ = cmd.Process.Kill(), cmd.Wait() }}
	defer time.AfterFunc(stack.Scaled(time.Minute), func() { _ = cmd.Process.Kill() }).Stop()
	if _, err := fmt.Fscanln(output, &m.Address); err != nil {
		m.Stop()
		return nil, fmt.Errorf("mitmproxy did not say where it listens: %w", err)
	}
	return m, nil
}
