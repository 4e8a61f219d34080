package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/sandboxnet"
)

const (
	httpsRow = "https"
	// httpsTarget is the lowest acceptable ratio to mitmproxy's rate.
	httpsTarget = 5
	connections = 16
	loadTime    = 2 * time.Second
	bodySize    = 1024
)

type httpsResult struct {
	Connections int          `json:"connections"`
	Rounds      int          `json:"rounds"`
	Direct      routeFigures `json:"direct"`
	Mitmproxy   routeFigures `json:"mitmproxy"`
	Gateway     routeFigures `json:"gateway"`
	Sandbox     routeFigures `json:"sandbox"`
	// Ratio is the gateway's rate over mitmproxy's, each with the client on the host.
	Ratio   float64 `json:"ratio"`
	Target  float64 `json:"target"`
	Reached bool    `json:"reached"`
}

type routeFigures struct {
	// figures are the latencies on a single connection.
	figures
	Added float64 `json:"added_p50_ms"`
	Rate  float64 `json:"requests_per_second"`
}

// route is a way from the client to the server, and what was measured on it.
type route struct {
	name string
	// client prepares the client, with more flags.
	client    func(flags ...string) *exec.Cmd
	rates     []float64
	latencies []time.Duration
}

// api accepts only the real token, so a request counts only if the token was injected.
func api(token string) http.HandlerFunc {
	body := bytes.Repeat([]byte("x"), bodySize)
	return func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") != "Bearer "+token {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = w.Write(body)
	}
}

func (b *bench) measureHTTPS(server *site.Site, token string, rounds int) (_ *httpsResult, err error) {
	dir := filepath.Dir(b.DataDir)
	program := filepath.Join(dir, "load")
	build := exec.CommandContext(b.ctx, "go", "build", "-buildvcs=false", "-o", program, "./bench/load")
	build.Dir, build.Env, build.Stderr = stack.Checkout(), append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	if err := build.Run(); err != nil {
		return nil, fmt.Errorf("build the client: %w", err)
	}
	proxy, err := startMitmproxy(b.ctx, server, token, filepath.Join(dir, "mitmproxy"))
	if err != nil {
		return nil, err
	}
	defer proxy.stop()
	id, err := b.sessionWithSecret(server.Name, token, program)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, b.remove(id)) }()

	direct := b.onHost("direct", server.Address, server.CAFile, token, program)
	mitm := b.onHost("mitmproxy", proxy.address, proxy.caFile, "placeholder", program)
	gateway, err := b.inSessionNetwork(id, server.Name, program)
	if err != nil {
		return nil, err
	}
	sandbox := &route{name: "sandbox", client: func(flags ...string) *exec.Cmd {
		return b.Command(b.ctx, append([]string{"exec", id, "--", "./load"}, flags...)...)
	}}
	for range rounds {
		for _, r := range []*route{direct, mitm, gateway, sandbox} {
			if err := r.measure(server.Name); err != nil {
				return nil, fmt.Errorf("%s: %w", r.name, err)
			}
		}
	}
	return newHTTPSResult(direct, mitm, gateway, sandbox), nil
}

// onHost is a route whose client is a process of the host.
func (b *bench) onHost(name, address, caFile, token string, command ...string) *route {
	return &route{name: name, client: func(flags ...string) *exec.Cmd {
		cmd := exec.CommandContext(b.ctx, command[0], slices.Concat(command[1:], flags, []string{"-connect", address})...)
		cmd.Env = []string{"SSL_CERT_FILE=" + caFile, "TOKEN=" + token}
		return cmd
	}}
}

// inSessionNetwork runs the client on the host, but inside a session's network namespace. The gateway treats
// it as that session, so the figure leaves out the sandbox's own cost.
func (b *bench) inSessionNetwork(id, host, program string) (*route, error) {
	sandboxes, err := b.SandboxesOf(id)
	if err != nil || len(sandboxes) != 1 {
		return nil, errors.Join(err, fmt.Errorf("the session has %d sandboxes, not one", len(sandboxes)))
	}
	caFile := filepath.Join(filepath.Dir(b.DataDir), "gateway.pem")
	if _, err := b.Coppice(b.ctx, "cp", id+":/usr/local/share/ca-certificates/coppice.crt", caFile); err != nil {
		return nil, err
	}
	known, err := b.Coppice(b.ctx, "exec", id, "--", "sh", "-c", "echo $TOKEN $(getent hosts "+host+")")
	if err != nil {
		return nil, err
	}
	var placeholder, address string
	_, err = fmt.Sscan(known, &placeholder, &address)
	namespace := sandboxnet.GatewayNamespace(filepath.Join(b.Config.Node.RunDir, sandboxes[0].ID))
	return b.onHost("gateway", address+":443", caFile, placeholder, "nsenter", "--net="+namespace, program), err
}

// sessionWithSecret makes a session that has the client, and a placeholder in $TOKEN.
func (b *bench) sessionWithSecret(host, token, program string) (string, error) {
	set := b.Command(b.ctx, "secret", "set", "TOKEN", "--host", host)
	set.Stdin, set.Stderr = strings.NewReader(token), os.Stderr
	if err := set.Run(); err != nil {
		return "", fmt.Errorf("set the secret: %w", err)
	}
	id, err := b.Coppice(b.ctx, "create", "--secret", "TOKEN")
	if err != nil {
		return "", err
	}
	if _, err := b.Coppice(b.ctx, "cp", program, id+":"); err != nil {
		return "", err
	}
	return id, b.awaitPool()
}

// measure adds one round: the rate on many connections, and latencies on one.
func (r *route) measure(host string) error {
	busy, err := r.load(host, connections)
	if err != nil {
		return err
	}
	alone, err := r.load(host, 1)
	r.rates, r.latencies = append(r.rates, float64(len(busy))/loadTime.Seconds()), append(r.latencies, alone...)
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

func newHTTPSResult(direct, mitm, gateway, sandbox *route) *httpsResult {
	floor := summarise("", direct.latencies).P50
	figuresOf := func(r *route) routeFigures {
		latency := summarise(r.name, r.latencies)
		return routeFigures{figures: latency, Added: latency.P50 - floor, Rate: slices.Sorted(slices.Values(r.rates))[(len(r.rates)-1)/2]}
	}
	h := &httpsResult{
		Connections: connections, Rounds: len(direct.rates), Target: httpsTarget,
		Direct: figuresOf(direct), Mitmproxy: figuresOf(mitm), Gateway: figuresOf(gateway), Sandbox: figuresOf(sandbox),
	}
	h.Ratio = h.Gateway.Rate / h.Mitmproxy.Rate
	h.Reached = h.Ratio >= h.Target
	return h
}

func (h *httpsResult) print(table io.Writer) {
	fmt.Fprintf(table, "\nHTTPS with a token put in: the rate on %d connections, and the latency on one.\n\n", h.Connections)
	fmt.Fprintln(table, "ROUTE\tREQUESTS/S\tP50\tP90\tP99\tADDED TO P50")
	for _, r := range []routeFigures{h.Direct, h.Mitmproxy, h.Gateway, h.Sandbox} {
		fmt.Fprintf(table, "%s\t%.0f\t%.2f\t%.2f\t%.2f\t%.2f\n", r.Name, r.Rate, r.P50, r.P90, r.P99, r.Added)
	}
	fmt.Fprintf(table, "\nThe gateway's rate is %.1f times mitmproxy's. Target: %.0f, %s. With the client in a sandbox it is %.1f times.\n",
		h.Ratio, h.Target, outcome(h.Reached), h.Sandbox.Rate/h.Mitmproxy.Rate)
}
