// Package supervisor is the process that `coppice up` leaves behind. It starts the stack's
// services in order, restarts any that exits, rotates their logs and merges their metrics. The
// services die with it, but the sandboxes do not.
package supervisor

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"

	"github.com/gofrs/flock"

	"github.com/coppice/coppice/cmd/coppice/internal/backup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
)

// Run is the body of the supervisor process. Launch writes a byte to its standard input once the
// stack is ready, and reads from stdout why the start failed.
func Run(ctx context.Context, s *stack.Stack, stdout io.Writer) error {
	log := openLog(s.DataPath("log"), "supervisor")
	defer log.Close()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	if conf, _ := s.Config(); conf.LogFormat == "json" {
		slog.SetDefault(slog.New(slog.NewJSONHandler(log, nil)).With("service", "supervisor"))
	}
	err := runServices(ctx, s)
	if err != nil {
		slog.Error("stopped", "error", err)
		fmt.Fprint(stdout, err)
	}
	return err
}

func runServices(ctx context.Context, s *stack.Stack) error {
	ids, err := s.ReadIdentity()
	if err != nil {
		return err
	}
	conf, err := s.Config()
	if err != nil {
		return err
	}
	for _, path := range []string{s.DataLock(), s.RuntimeLock()} {
		lock := flock.New(path)
		if _, err := lock.TryLockContext(ctx, stack.PollInterval); err != nil {
			return err
		}
		defer lock.Close()
	}
	if err := os.WriteFile(s.RuntimeLock(), []byte(strconv.Itoa(os.Getpid())), 0o600); err != nil {
		return err
	}
	defer writePID(s.DataPath("run"), "supervisor", os.Getpid())()

	ctx, abort := context.WithCancel(ctx)
	defer abort()
	group := programGroup{logDir: s.DataPath("log"), pidDir: s.DataPath("run")}
	go func() {
		if _, err := os.Stdin.Read(make([]byte, 1)); err != nil {
			abort()
			return
		}
		group.enableRestarts()
	}()
	if conf.Metrics.Listen != "" {
		metrics, err := serveMetrics(s, conf)
		if err != nil {
			return err
		}
		defer metrics.Close()
	}
	var programs []program
	for _, v := range s.ServicesFor(conf) {
		p := program{name: v.Name, Process: s.Process(v, ids, conf)}
		if v == stack.Credentials {
			p.before = func(ctx context.Context) error { return backup.LoadPendingKeys(ctx, s, conf) }
		}
		if conf.Metrics.Listen != "" {
			p.Env = append(p.Env, "COPPICE__METRICS__LISTEN=unix:"+s.MetricsSocket(v))
		}
		programs = append(programs, p)
	}
	return group.run(ctx, programs)
}
