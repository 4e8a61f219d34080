// Package daemon is the common main function of the services. It reads the configuration, sets up
// logs, metrics and traces, and runs until it gets a signal.
package daemon

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/telemetry"
)

// Main runs a service, whose context ends at SIGINT or SIGTERM.
func Main(name string, run func(context.Context, config.Config) error) {
	path := flag.String("config", "/etc/coppice/config.yaml", "the configuration `file`, or nothing for the environment alone")
	flag.Parse()

	// This logger is used until the configuration has been read.
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)).With("service", name))

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	settings, err := config.Read(*path)
	var flush func()
	if err == nil {
		flush, err = telemetry.Start(name, settings)
	}
	if err == nil {
		err = run(ctx, settings)
		flush()
	}
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		slog.Error("stopped", "error", err)
		os.Exit(1)
	}
}
