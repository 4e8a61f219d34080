package report

import (
	"fmt"
	"io"
	"slices"
	"time"
)

// httpsTarget is the lowest acceptable ratio to mitmproxy's rate.
const httpsTarget = 5

// HTTPS compares the gateway with mitmproxy.
type HTTPS struct {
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
	// Figures are the latencies on a single connection.
	Figures
	Added float64 `json:"added_p50_ms"`
	Rate  float64 `json:"requests_per_second"`
}

// Route is what was measured on one way from the client to the server.
type Route struct {
	Name string
	// Rates has the requests per second of each round.
	Rates     []float64
	Latencies []time.Duration
}

// NewHTTPS compares the routes, whose rates were measured on that many connections.
func NewHTTPS(connections int, direct, mitm, gateway, sandbox Route) *HTTPS {
	floor := Summarise("", direct.Latencies).P50
	figuresOf := func(r Route) routeFigures {
		latency := Summarise(r.Name, r.Latencies)
		return routeFigures{Figures: latency, Added: latency.P50 - floor, Rate: slices.Sorted(slices.Values(r.Rates))[(len(r.Rates)-1)/2]}
	}
	h := &HTTPS{
		Connections: connections, Rounds: len(direct.Rates), Target: httpsTarget,
		Direct: figuresOf(direct), Mitmproxy: figuresOf(mitm), Gateway: figuresOf(gateway), Sandbox: figuresOf(sandbox),
	}
	h.Ratio = h.Gateway.Rate / h.Mitmproxy.Rate
	h.Reached = h.Ratio >= h.Target
	return h
}

func (h *HTTPS) print(table io.Writer) {
	fmt.Fprintf(table, "\nHTTPS with a token put in: the rate on %d connections, and the latency on one.\n\n", h.Connections)
	fmt.Fprintln(table, "ROUTE\tREQUESTS/S\tP50\tP90\tP99\tADDED TO P50")
	for _, r := range []routeFigures{h.Direct, h.Mitmproxy, h.Gateway, h.Sandbox} {
		fmt.Fprintf(table, "%s\t%.0f\t%.2f\t%.2f\t%.2f\t%.2f\n", r.Name, r.Rate, r.P50, r.P90, r.P99, r.Added)
	}
	fmt.Fprintf(table, "\nThe gateway's rate is %.1f times mitmproxy's. Target: %.0f, %s. With the client in a sandbox it is %.1f times.\n",
		h.Ratio, h.Target, outcome(h.Reached), h.Sandbox.Rate/h.Mitmproxy.Rate)
}
