package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
)

// percentileSamples is how many it takes to give more than a median.
const percentileSamples = 200

// report is the whole run, as bench.json has it.
type report struct {
	Version     int          `json:"version"`
	Time        time.Time    `json:"time"`
	Isolation   string       `json:"isolation"`
	Kernel      string       `json:"kernel"`
	CPUs        uint32       `json:"cpus"`
	MemoryBytes uint64       `json:"memory_bytes"`
	Rows        []result     `json:"rows"`
	HTTPS       *httpsResult `json:"https,omitempty"`
	Trials      []comparison `json:"trials,omitempty"`
}

type result struct {
	figures
	// Ratios are relative to the first of the baselines.
	Baselines []figures `json:"baselines"`
	Ratios    []ratio   `json:"ratios"`
	Pool      poolUse   `json:"pool"`
}

// ratio is a percentile over the baseline's median.
type ratio struct {
	Of      string  `json:"of"`
	Ratio   float64 `json:"ratio"`
	Target  float64 `json:"target,omitempty"`
	Reached *bool   `json:"reached,omitempty"`
}

type figures struct {
	Name    string    `json:"name"`
	P50     float64   `json:"p50_ms"`
	P90     float64   `json:"p90_ms"`
	P99     float64   `json:"p99_ms"`
	Samples []float64 `json:"samples_ms"`
}

type poolUse struct {
	Hits   uint64 `json:"hits"`
	Misses uint64 `json:"misses"`
}

func (p poolUse) String() string {
	if p == (poolUse{}) {
		return ""
	}
	return fmt.Sprintf("%d of %d from the pool", p.Hits, p.Hits+p.Misses)
}

func (b *bench) newReport() (*report, error) {
	node, err := b.node()
	if err != nil {
		return nil, err
	}
	var system unix.Utsname
	err = unix.Uname(&system)
	return &report{
		Version: 1, Time: time.Now().UTC(), Isolation: node.GetIsolation(), Kernel: unix.ByteSliceToString(system.Release[:]),
		CPUs: node.GetCapacity().GetCpus(), MemoryBytes: node.GetCapacity().GetMemoryBytes(),
	}, err
}

// newResult takes the row's figures, and then those of its baselines.
func newResult(row row, measured []figures, pool poolUse) result {
	r := result{figures: measured[0], Baselines: measured[1:], Pool: pool}
	add := func(of string, value, target float64) {
		c := compare("", value, "", r.Baselines[0].P50).within(target)
		r.Ratios = append(r.Ratios, ratio{of, c.Ratio, c.Target, c.Reached})
	}
	if add("p50", r.P50, row.p50); row.p99 > 0 {
		add("p99", r.P99, row.p99)
	}
	return r
}

func summarise(name string, times []time.Duration) figures {
	f := figures{Name: name, P50: percentile(times, 50), P90: percentile(times, 90), P99: percentile(times, 99)}
	for _, one := range times {
		f.Samples = append(f.Samples, milliseconds(one))
	}
	return f
}

// percentile is by nearest rank, so it is a time that was measured.
func percentile(times []time.Duration, percent int) float64 {
	rank := int(math.Ceil(float64(percent*len(times)) / 100))
	return milliseconds(slices.Sorted(slices.Values(times))[rank-1])
}

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// columns leaves out the percentiles that too few samples cannot give.
func (f figures) columns() string {
	if len(f.Samples) < percentileSamples {
		return fmt.Sprintf("%d\t%.1f\t-\t-", len(f.Samples), f.P50)
	}
	return fmt.Sprintf("%d\t%.1f\t%.1f\t%.1f", len(f.Samples), f.P50, f.P90, f.P99)
}

func (r result) print(table io.Writer) {
	var ratios []string
	for _, one := range r.Ratios {
		text := fmt.Sprintf("%s %.2f", one.Of, one.Ratio)
		if one.Reached != nil {
			text += fmt.Sprintf(" (%.2f, %s)", one.Target, outcome(*one.Reached))
		}
		ratios = append(ratios, text)
	}
	fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", r.Name, r.columns(), strings.Join(ratios, "; "), r.Pool)
	for _, baseline := range r.Baselines {
		fmt.Fprintf(table, "  %s\t%s\t\t\n", baseline.Name, baseline.columns())
	}
}

func (r *report) print(w io.Writer) error {
	fmt.Fprintf(w, "\n%s on Linux %s, %d CPUs, %s. Times are in milliseconds.\n\n", r.Isolation, r.Kernel, r.CPUs, units.BytesSize(float64(r.MemoryBytes)))
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if len(r.Rows) > 0 {
		fmt.Fprintln(table, "ROW, AND ITS BASELINES\tSAMPLES\tP50\tP90\tP99\tRATIO (TARGET)\tCREATES")
	}
	for _, row := range r.Rows {
		row.print(table)
	}
	if r.HTTPS != nil {
		r.HTTPS.print(table)
	}
	if len(r.Trials) > 0 {
		printComparisons(table, r.Trials)
	}
	return table.Flush()
}

func outcome(reached bool) string {
	if reached {
		return "reached"
	}
	return "MISSED"
}

func (r *report) save(path string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}
