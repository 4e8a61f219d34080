// Command coppice-edge serves HTTP: sessions' ports, E2B's API, MCP and the console. It is only a
// client of the public API.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/upstream"
	"github.com/coppice/coppice/services/edge/internal/builds"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

const (
	headerTimeout = 30 * time.Second
	idleTimeout   = 5 * time.Minute
	maxHeader     = 64 << 10
)

func main() {
	daemon.AllocateHeapBallast()
	daemon.Main("edge", run)
}

func run(ctx context.Context, settings config.Config) error {
	conf := settings.Edge
	if conf.Listen == "" || conf.Domain == "" || conf.StateDir == "" {
		return errors.New("set edge.listen, edge.domain and edge.state_dir")
	}
	key, err := apikey.Read(conf.APIKeyFile)
	if err != nil {
		return fmt.Errorf("edge.api_key_file: %w", err)
	}
	api, err := client.New(client.Config{
		Addr: cmp.Or(conf.APIAddress, settings.Scheduler.Listen), APIKey: key, CAFile: conf.APICAFile, EdgeURL: conf.Scheme() + "://" + conf.Domain,
	}, rpc.ClientOptions...)
	if err != nil {
		return err
	}
	defer api.Close()
	// Callers choose the registry, so it gets the same address guard as a sandbox's egress.
	registries, err := upstream.NewDialer(settings.Gateway)
	if err != nil {
		return err
	}
	consoleURL, err := api.ConsoleURL()
	if err != nil {
		return fmt.Errorf("edge.domain: %w", err)
	}
	sandboxes := &sandbox.Sandboxes{Client: api, Domain: conf.Domain, Secret: []byte(key)}
	server := &http.Server{
		Addr: conf.Listen, Handler: withTelemetry(newRouter(sandboxes, builds.New(ctx, api, registries, conf.StateDir), consoleURL)),
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeader,
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	slog.Info("started", "address", conf.Listen)
	if conf.TLS.CertFile != "" {
		err = server.ListenAndServeTLS(conf.TLS.CertFile, conf.TLS.KeyFile)
	} else {
		err = server.ListenAndServe()
	}
	return cmp.Or(ctx.Err(), err)
}
