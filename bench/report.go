package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
)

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
	Baseline figures `json:"baseline"`
	// Ratio is of the two medians.
	Ratio   float64  `json:"ratio"`
	Target  float64  `json:"target,omitempty"`
	Reached *bool    `json:"reached,omitempty"`
	Pool    *poolUse `json:"pool,omitempty"`
}

type figures struct {
	Name    string  `json:"name"`
	Samples int     `json:"samples"`
	P50     float64 `json:"p50_ms"`
	P90     float64 `json:"p90_ms"`
	P99     float64 `json:"p99_ms"`
}

type poolUse struct {
	Hits   uint64 `json:"hits"`
	Misses uint64 `json:"misses"`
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

func newResult(row row, own, base []time.Duration, pool poolUse) result {
	r := result{figures: summarise(row.name, own), Baseline: summarise(row.baseline.name, base), Target: row.target}
	r.Ratio = r.P50 / r.Baseline.P50
	if row.target > 0 {
		r.Reached = new(r.Ratio <= row.target)
	}
	if row.showPool {
		r.Pool = &pool
	}
	return r
}

// summarise takes percentiles by nearest rank, so each is a time that was measured.
func summarise(name string, samples []time.Duration) figures {
	sorted := slices.Sorted(slices.Values(samples))
	percentile := func(percent int) float64 {
		rank := int(math.Ceil(float64(percent*len(sorted)) / 100))
		return float64(sorted[rank-1].Microseconds()) / 1000
	}
	return figures{Name: name, Samples: len(sorted), P50: percentile(50), P90: percentile(90), P99: percentile(99)}
}

func (r *report) print(w io.Writer) error {
	fmt.Fprintf(w, "\n%s on Linux %s, %d CPUs, %s. Times are in milliseconds.\n\n", r.Isolation, r.Kernel, r.CPUs, units.BytesSize(float64(r.MemoryBytes)))
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if len(r.Rows) > 0 {
		fmt.Fprintln(table, "ROW\tSAMPLES\tP50\tP90\tP99\tBASELINE\tITS P50\tRATIO\tTARGET\tPOOL HITS")
	}
	for _, row := range r.Rows {
		target, pool := "-", "-"
		if row.Reached != nil {
			target = fmt.Sprintf("%.2f, %s", row.Target, outcome(*row.Reached))
		}
		if row.Pool != nil {
			pool = fmt.Sprintf("%d of %d", row.Pool.Hits, row.Pool.Hits+row.Pool.Misses)
		}
		fmt.Fprintf(table, "%s\t%d\t%.1f\t%.1f\t%.1f\t%s\t%.1f\t%.2f\t%s\t%s\n",
			row.Name, row.Samples, row.P50, row.P90, row.P99, row.Baseline.Name, row.Baseline.P50, row.Ratio, target, pool)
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
