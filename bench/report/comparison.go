package report

import (
	"fmt"
	"io"
	"time"
)

// Comparison is a trial's figure.
type Comparison struct {
	Name     string  `json:"name"`
	Unit     string  `json:"unit"`
	Value    float64 `json:"value"`
	Baseline struct {
		Name  string  `json:"name"`
		Value float64 `json:"value"`
	} `json:"baseline"`
	Ratio   float64 `json:"ratio"`
	Target  float64 `json:"target,omitempty"`
	Reached *bool   `json:"reached,omitempty"`
	Note    string  `json:"note,omitempty"`
}

// Compare relates a value to its baseline.
func Compare(unit string, value float64, baseline string, baselineValue float64) Comparison {
	c := Comparison{Unit: unit, Value: value, Ratio: value / baselineValue}
	c.Baseline.Name, c.Baseline.Value = baseline, baselineValue
	return c
}

// CompareMedians relates the medians of two series.
func CompareMedians(own []time.Duration, baseline string, base []time.Duration) Comparison {
	return Compare("ms", Percentile(own, 50), baseline, Percentile(base, 50))
}

// Named is for one of a trial's several figures.
func (c Comparison) Named(name string) Comparison {
	c.Name = name
	return c
}

// Within sets the highest acceptable ratio. Zero means no target.
func (c Comparison) Within(target float64) Comparison {
	if target > 0 {
		c.Target, c.Reached = target, new(c.Ratio <= target)
	}
	return c
}

func printComparisons(table io.Writer, all []Comparison) {
	fmt.Fprintln(table, "\nTRIAL\tFIGURE\tBASELINE\tITS FIGURE\tRATIO\tTARGET\tNOTE")
	for _, c := range all {
		target := "-"
		if c.Reached != nil {
			target = fmt.Sprintf("%.2f, %s", c.Target, outcome(*c.Reached))
		}
		fmt.Fprintf(table, "%s\t%.1f %s\t%s\t%.1f %s\t%.3f\t%s\t%s\n", c.Name, c.Value, c.Unit, c.Baseline.Name, c.Baseline.Value, c.Unit, c.Ratio, target, c.Note)
	}
}
