// Package https measures requests through the gateway, beside other routes to the same server.
package https

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/coppice/coppice/bench/mitmproxy"
	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/sandboxnet"
)

const (
	connections = 16
	loadTime    = 2 * time.Second
	bodySize    = 1024
)

// route is a way from the client to the server, and what was measured on it.
type route struct {
	report.Route
	// client prepares the client, with more flags.
	client func(flags ...string) *exec.Cmd
}

// API accepts only the real token, so a request counts only if the token was injected.
func API(token string) http.HandlerFunc {
	body := bytes.Repeat([]byte("x"), bodySize)
	return func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") != "Bearer "+token {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = w.Write(body)
	}
}

// Measure takes each route in turn, for that many rounds.
func Measure(b *rig.Bench, server *site.Site, token string, rounds int) (_ *report.HTTPS, err error) {
	dir := filepath.Dir(b.DataDir)
	program := filepath.Join(dir, "load")
	build := exec.CommandContext(b.Ctx, "go", "build", "-buildvcs=false", "-o", program, "./bench/load")
	build.Dir, build.Env, build.Stderr = stack.Checkout(), append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	if err := build.Run(); err != nil {
		return nil, fmt.Errorf("build the client: %w", err)
	}
	proxy, err := mitmproxy.Start(b.Ctx, server, token, filepath.Join(dir, "mitmproxy"))
	if err != nil {
		return nil, err
	}
	defer proxy.Stop()
	id, err := sessionWithSecret(b, server.Name, token, program)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, b.Remove(id)) }()

	direct := onHost(b, "direct", server.Address, server.CAFile, token, program)
	mitm := onHost(b, "mitmproxy", proxy.Address, proxy.CAFile, "placeholder", program)
	gateway, err := inSessionNetwork(b, id, server.Name, program)
	if err != nil {
		return nil, err
	}
	sandbox := &route{Route: report.Route{Name: "sandbox"}, client: func(flags ...string) *exec.Cmd {
		return b.Command(b.Ctx, append([]string{"exec", id, "--", "./load"}, flags...)...)
	}}
	for range rounds {
		for _, r := range []*route{direct, mitm, gateway, sandbox} {
			if err := r.measure(server.Name); err != nil {
				return nil, fmt.Errorf("%s: %w", r.Name, err)
			}
		}
	}
	return report.NewHTTPS(connections, direct.Route, mitm.Route, gateway.Route, sandbox.Route), nil
}

// onHost is a route whose client is a process of the host.
func onHost(b *rig.Bench, name, address, caFile, token string, command ...string) *route {
	return &route{Route: report.Route{Name: name}, client: func(flags ...string) *exec.Cmd {
		cmd := exec.CommandContext(b.Ctx, command[0], slices.Concat(command[1:], flags, []string{"-connect", address})...)
		cmd.Env = []string{"SSL_CERT_FILE=" + caFile, "TOKEN=" + token}
		return cmd
	}}
}

// inSessionNetwork runs the client on the host, but inside a session's network namespace. The gateway treats
// it as that session, so the figure leaves out the sandbox's own cost.
func inSessionNetwork(b *rig.Bench, id, host, program string) (*route, error) {
	sandboxes, err := b.SandboxesOf(id)
	if err != nil || len(sandboxes) != 1 {
		return nil, errors.Join(err, fmt.Errorf("the session has %d sandboxes, not one", len(sandboxes)))
	}
	caFile := filepath.Join(filepath.Dir(b.DataDir), "gateway.pem")
	if _, err := b.Coppice(b.Ctx, "cp", id+":/usr/local/share/ca-certificates/coppice.crt", caFile); err != nil {
		return nil, err
	}
	known, err := b.Coppice(b.Ctx, "exec", id, "--", "sh", "-c", "echo $TOKEN $(getent hosts "+host+")")
	if err != nil {
		return nil, err
	}
	var placeholder, address string
	_, err = fmt.Sscan(known, &placeholder, &address)
	namespace := sandboxnet.GatewayNamespace(filepath.Join(b.Config.Node.RunDir, sandboxes[0].ID))
	return onHost(b, "gateway", address+":443", caFile, placeholder, "nsenter", "--net="+namespace, program), err
}

// sessionWithSecret makes a session that has the client, and a placeholder in $TOKEN.
func sessionWithSecret(b *rig.Bench, host, token, program string) (string, error) {
	set := b.Command(b.Ctx, "secret", "set", "TOKEN", "--host", host)
	set.Stdin, set.Stderr = strings.NewReader(token), os.Stderr
	if err := set.Run(); err != nil {
		return "", fmt.Errorf("set the secret: %w", err)
	}
	id, err := b.Coppice(b.Ctx, "create", "--secret", "TOKEN")
	if err != nil {
		return "", err
	}
	if _, err := b.Coppice(b.Ctx, "cp", program, id+":"); err != nil {
		return "", err
	}
	return id, b.AwaitPool()
}

// measure adds one round: the rate on many connections, and latencies on one.
func (r *route) measure(host string) error {
	busy, err := r.load(host, connections)
	if err != nil {
		return err
	}
	alone, err := r.load(host, 1)
	r.Rates, r.Latencies = append(r.Rates, float64(len(busy))/loadTime.Seconds()), append(r.Latencies, alone...)
	return err
}

func (r *route) load(host string, connections int) (latencies []time.Duration, err error) {
	cmd := r.client("-host", host, "-connections", strconv.Itoa(connections), "-time", loadTime.String())
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, err
	}
	if err = json.Unmarshal(output, &latencies); err == nil && len(latencies) == 0 {
		err = fmt.Errorf("no request was answered within %s", loadTime)
	}
	return latencies, err
}
