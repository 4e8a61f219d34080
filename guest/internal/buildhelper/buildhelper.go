// Package buildhelper does a builder's tasks. It runs as an ordinary command, outside the daemon's
// process.
package buildhelper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/coppice/coppice/internal/buildtask"
)

// Main does a task, which is given as JSON, and exits.
func Main(task string) {
	if err := run(task); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func run(text string) error {
	var task buildtask.Task
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(&task); {
	case err != nil:
		return fmt.Errorf("the node may be older than the builder: %w", err)
	case len(task.Mount) > 0:
		return mountAll(task.Mount)
	case task.Unmount:
		return unmountAll()
	case task.Erase:
		return erase(buildtask.MountDir)
	case task.Download != nil:
		return download(*task.Download)
	default:
		return errors.New("the task is empty")
	}
}
