package checks

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/coppice/coppice/cmd/coppice-selftest/internal/report"
)

var errUnfinished = errors.New("it did not finish")

// recorder collects the results, and shows progress on standard error.
type recorder struct {
	results report.Results
	out     *json.Encoder
}

// run runs a check. It counts as failed until it has returned, since this process may be killed.
func (r *recorder) run(name string, check func() error) error {
	r.add(name, errUnfinished)
	fmt.Fprintf(os.Stderr, "%s %s\n", time.Now().Format(time.TimeOnly), name)
	err := check()
	if err != nil {
		fmt.Fprintln(os.Stderr, "That failed:", err)
	}
	r.results.Checks[len(r.results.Checks)-1] = report.NewCheck(name, err)
	r.publish()
	return err
}

// add records a result, and reports whether it is a pass.
func (r *recorder) add(name string, err error) bool {
	r.results.Checks = append(r.results.Checks, report.NewCheck(name, err))
	r.publish()
	return err == nil
}

// publish can fail only if the reader has died, and this process is then about to be killed.
func (r *recorder) publish() { _ = r.out.Encode(r.results) }
