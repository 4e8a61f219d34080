package stack

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/coppice/coppice/internal/config"
)

// Checkout is the source tree that this program was built from.
func Checkout() string {
	_, source, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(source), "..", "..")
}

// Bin is the path of a program that `make build` made.
func Bin(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("COPPICE_TEST_BIN"), filepath.Join(Checkout(), "bin")), name)
}

// Isolation is the driver under test.
func Isolation() string { return cmp.Or(os.Getenv("COPPICE_TEST_ISOLATION"), "gvisor") }

// Scaled adapts a timeout to the machine's speed.
func Scaled(timeout time.Duration) time.Duration {
	scale, _ := timeoutScale() // New reports a bad value.
	return time.Duration(float64(timeout) * scale)
}

func timeoutScale() (float64, error) {
	text := cmp.Or(os.Getenv("COPPICE_TEST_TIMEOUT_SCALE"), "1")
	if scale, err := strconv.ParseFloat(text, 64); err == nil && scale > 0 {
		return scale, nil
	}
	return 1, fmt.Errorf("COPPICE_TEST_TIMEOUT_SCALE must be a number above zero, not %q", text)
}

// Eventually repeats check until it passes, and else returns its last error.
// It scales the timeout.
func Eventually(ctx context.Context, timeout time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, Scaled(timeout))
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(Scaled(20 * time.Millisecond)):
		case <-ctx.Done():
			return err
		}
	}
}

// writeSettings writes the scaled timeouts, under COPPICE_TEST_CONFIG, under overrides.
func writeSettings(path string, overrides map[string]any) error {
	defaults := config.Default()
	settings := map[string]any{}
	set(settings, "scheduler.node_timeout", Scaled(defaults.Scheduler.NodeTimeout))
	// Tests and benchmarks count warm sandboxes, and misses.
	set(settings, "node.pool_growth", 1)
	set(settings, "node.guest_timeout", Scaled(defaults.Node.GuestTimeout))
	if extraFile := os.Getenv("COPPICE_TEST_CONFIG"); extraFile != "" {
		var extra map[string]any
		text, err := os.ReadFile(extraFile)
		if err == nil {
			err = yaml.Unmarshal(text, &extra)
		}
		if err != nil {
			return fmt.Errorf("COPPICE_TEST_CONFIG: %w", err)
		}
		merge(settings, extra)
	}
	for key, value := range overrides {
		set(settings, key, value)
	}
	text, err := yaml.Marshal(settings)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}

func set(settings map[string]any, path string, value any) {
	key, rest, nested := strings.Cut(path, ".")
	if nested {
		section := map[string]any{}
		set(section, rest, value)
		value = section
	}
	merge(settings, map[string]any{key: value})
}

func merge(into, from map[string]any) {
	for key, value := range from {
		old, oldIsSection := into[key].(map[string]any)
		if section, isSection := value.(map[string]any); isSection && oldIsSection {
			merge(old, section)
		} else {
			into[key] = value
		}
	}
}
