// Package daemon is what every service's main does: read the configuration, set
// up logging, and run until told to stop.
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
)

// Main runs a service, whose context ends at SIGINT or SIGTERM.
func Main(name string, run func(context.Context, config.Config) error) {
	path := flag.String("config", "/etc/coppice/config.yaml", "the configuration `file`, or nothing for the environment alone")
	flag.Parse()

	var level slog.LevelVar
	handler := slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: &level})
	slog.SetDefault(slog.New(handler).With("service", name))

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	settings, err := config.Read(*path)
	if err == nil {
		err = level.UnmarshalText([]byte(settings.LogLevel))
	}
	if err == nil {
		err = run(ctx, settings)
	}
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		slog.Error("stopped", "error", err)
		os.Exit(1)
	}
}
