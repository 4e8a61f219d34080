// Package report holds the results of a benchmark run, and writes them as a table and as JSON.
package report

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
)

// PercentileSamples is the number of samples below which only the median is given.
const PercentileSamples = 200

// Report is the whole run, as bench.json has it.
type Report struct {
	Version     int          `json:"version"`
	Time        time.Time    `json:"time"`
	Isolation   string       `json:"isolation"`
	Kernel      string       `json:"kernel"`
	CPUs        uint32       `json:"cpus"`
	MemoryBytes uint64       `json:"memory_bytes"`
	Rows        []Row        `json:"rows"`
	HTTPS       *HTTPS       `json:"https,omitempty"`
	Trials      []Comparison `json:"trials,omitempty"`
}

// Row is one kind of work, beside its baselines.
type Row struct {
	Figures
	// Ratios are relative to the first of the baselines.
	Baselines []Figures `json:"baselines"`
	Ratios    []ratio   `json:"ratios"`
	Pool      PoolUse   `json:"pool"`
}

// ratio is a percentile over the baseline's median.
type ratio struct {
	Of      string  `json:"of"`
	Ratio   float64 `json:"ratio"`
	Target  float64 `json:"target,omitempty"`
	Reached *bool   `json:"reached,omitempty"`
}

// Figures summarises the times of one series.
type Figures struct {
	Name    string    `json:"name"`
	P50     float64   `json:"p50_ms"`
	P90     float64   `json:"p90_ms"`
	P99     float64   `json:"p99_ms"`
	Samples []float64 `json:"samples_ms"`
}

// PoolUse counts the creates that the warm pool did and did not serve.
type PoolUse struct {
	Hits   uint64 `json:"hits"`
	Misses uint64 `json:"misses"`
}

func (p PoolUse) String() string {
	if p == (PoolUse{}) {
		return ""
	}
	return fmt.Sprintf("%d of %d from the pool", p.Hits, p.Hits+p.Misses)
}

// NewRow takes the row's figures, and then those of its baselines.
func NewRow(measured []Figures, pool PoolUse, p50Target, p99Target float64) Row {
	r := Row{Figures: measured[0], Baselines: measured[1:], Pool: pool}
	if len(r.Baselines) == 0 {
		return r
	}
	add := func(of string, value, target float64) {
		c := Compare("", value, "", r.Baselines[0].P50).Within(target)
		r.Ratios = append(r.Ratios, ratio{of, c.Ratio, c.Target, c.Reached})
	}
	if add("p50", r.P50, p50Target); p99Target > 0 {
		add("p99", r.P99, p99Target)
	}
	return r
}

// Summarise computes the figures of a series.
func Summarise(name string, times []time.Duration) Figures {
	f := Figures{Name: name, P50: Percentile(times, 50), P90: Percentile(times, 90), P99: Percentile(times, 99)}
	for _, one := range times {
		f.Samples = append(f.Samples, Milliseconds(one))
	}
	return f
}

// Percentile is by nearest rank, so it is a time that was measured.
func Percentile(times []time.Duration, percent int) float64 {
	rank := int(math.Ceil(float64(percent*len(times)) / 100))
	return Milliseconds(slices.Sorted(slices.Values(times))[rank-1])
}

// Milliseconds converts a time to the unit of the report.
func Milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// columns leaves out the percentiles if there are too few samples.
func (f Figures) columns() string {
	if len(f.Samples) < PercentileSamples {
		return fmt.Sprintf("%d\t%.1f\t-\t-", len(f.Samples), f.P50)
	}
	return fmt.Sprintf("%d\t%.1f\t%.1f\t%.1f", len(f.Samples), f.P50, f.P90, f.P99)
}

func (r Row) print(table io.Writer) {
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

// Print writes the report as a table.
func (r *Report) Print(w io.Writer) error {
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

// Save writes the report as JSON.
func (r *Report) Save(path string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}
