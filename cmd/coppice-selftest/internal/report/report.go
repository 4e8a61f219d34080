// Package report holds the outcome of a self-test, and writes it as text or JSON.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"
)

// Report is a whole self-test.
type Report struct {
	Version string    `json:"version"`
	Time    time.Time `json:"time"`
	Host    Host      `json:"host"`
	Results
}

// Results is what the checks find. The first three fields are also in `coppice doctor --json`.
type Results struct {
	Isolation      string   `json:"isolation"`
	RuntimeVersion string   `json:"runtime_version"`
	Checks         []Check  `json:"checks"`
	Timings        []Timing `json:"timings"`
}

// Check is the result of one check.
type Check struct {
	Name   string `json:"name"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
}

// NewCheck returns a check that has passed if err is nil.
func NewCheck(name string, err error) Check {
	if err != nil {
		return Check{Name: name, Detail: err.Error()}
	}
	return Check{Name: name, OK: true}
}

// Timing is one row of the benchmark.
type Timing struct {
	Name    string    `json:"name"`
	Median  float64   `json:"median_ms"`
	Samples []float64 `json:"samples_ms"`
}

// Err names the first check that failed and its cause, or is nil if all passed.
func (r *Report) Err() error {
	failed := slices.DeleteFunc(slices.Clone(r.Checks), func(c Check) bool { return c.OK })
	if len(failed) == 0 {
		return nil
	}
	cause, _, _ := strings.Cut(failed[0].Detail, "\n")
	return fmt.Errorf("%d of %d checks failed, first %s: %s", len(failed), len(r.Checks), failed[0].Name, cause)
}

// WriteJSON writes the report as one object.
func (r Report) WriteJSON(w io.Writer) error {
	if r.Timings == nil {
		r.Timings = []Timing{}
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(struct {
		OK bool `json:"ok"`
		Report
	}{r.Err() == nil, r})
}

// WriteText writes the report for people.
func (r *Report) WriteText(w io.Writer) error {
	table, h := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0), r.Host
	virtual := ""
	if h.Virtual {
		virtual = ", a virtual machine"
	}
	fmt.Fprintf(table, "Coppice\t%s, tested at %s\n", r.Version, r.Time.Format(time.RFC3339))
	fmt.Fprintf(table, "Host\t%s, %s%s\n", h.System, h.Architecture, virtual)
	fmt.Fprintf(table, "Processors\t%d of %s, with a load of %.2f beforehand\n", h.CPUs, h.Processor, h.Load)
	fmt.Fprintf(table, "Memory\t%s\nKernel\t%s\n", units.BytesSize(float64(h.MemoryBytes)), h.Kernel)
	fmt.Fprintf(table, "Control groups\tversion %d\n", h.CgroupVersion)
	fmt.Fprintf(table, "Driver\t%s\nRuntime\t%s\n\n", cmp.Or(r.Isolation, "none"), cmp.Or(r.RuntimeVersion, unknown))

	for _, c := range r.Checks {
		if c.OK {
			fmt.Fprintf(table, "ok      %s\n", strings.TrimSuffix(c.Name+": "+c.Detail, ": "))
		} else {
			fmt.Fprintf(table, "FAILED  %s: %s\n", c.Name, strings.ReplaceAll(c.Detail, "\n", "\n          "))
		}
	}
	if len(r.Timings) > 0 {
		fmt.Fprint(table, "\nEach time lasts until a first command has run, or for suspend until the snapshot is stored.\n")
		fmt.Fprint(table, "OPERATION\tMEDIAN\tFASTEST\tSLOWEST\tSAMPLES\n")
	}
	for _, t := range r.Timings {
		fmt.Fprintf(table, "%s\t%.1f ms\t%.1f ms\t%.1f ms\t%d\n", t.Name, t.Median, slices.Min(t.Samples), slices.Max(t.Samples), len(t.Samples))
	}
	if r.Err() == nil {
		fmt.Fprintf(table, "\nAll %d checks passed.\n", len(r.Checks))
	} else {
		fmt.Fprint(table, "\nThe self-test FAILED. Checks that are not listed did not run.\n")
	}
	return table.Flush()
}
