package rows

import (
	"errors"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/config"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	webServer = "python3 -m http.server 8000"
	webProbe  = "curl -sf localhost:8000"
)

// startDefaultStack starts a stack whose pool follows demand, as it does by default.
func startDefaultStack(b *rig.Bench) (*rig.Bench, error) {
	return b.StartStack(stack.Options{Isolation: b.Config.Node.Isolation, Settings: map[string]any{"node.pool_growth": config.Default().Node.PoolGrowth}})
}

// createsFromTemplate creates sessions from a template with a size of its own and a running server.
func createsFromTemplate(b *rig.Bench) (sample, error) {
	source, err := b.Subject(768*units.MiB, nil)
	if err != nil {
		return nil, err
	}
	if output, err := b.Command(b.Ctx, "template", "build", "web", "--session", source, "--start", webServer, "--ready", webProbe).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("%w: %s", err, output)
	}
	return startsAgain(b, func() (string, error) { return b.Create(&v1.CreateSessionRequest{Template: "web"}) }), nil
}

// forksOfOneSnapshot forks the same snapshot of a session with a running server.
func forksOfOneSnapshot(b *rig.Bench) (sample, error) {
	parent, err := b.Subject(0, nil)
	if err != nil {
		return nil, err
	}
	if _, err := b.Background(parent, webServer); err != nil {
		return nil, err
	}
	if err := stack.Eventually(b.Ctx, time.Minute, func() error { return b.Exec(parent, "sh", "-c", webProbe) }); err != nil {
		return nil, err
	}
	taken, err := b.Snapshots.CreateSnapshot(b.Ctx, &v1.CreateSnapshotRequest{Session: parent, Kind: v1.SnapshotKind_SNAPSHOT_KIND_FULL})
	return startsAgain(b, func() (string, error) {
		forked, err := b.Sessions.ForkSession(b.Ctx, &v1.ForkSessionRequest{Session: parent, Point: &v1.ForkSessionRequest_Snapshot{Snapshot: taken.GetSnapshot().GetId()}})
		if err != nil {
			return "", err
		}
		return forked.GetSessions()[0].GetId(), nil
	}), err
}

// startsAgain times a start and a first command. It then checks the server, and waits for the
// refill, which would slow the baseline.
func startsAgain(b *rig.Bench, start func() (id string, _ error)) sample {
	return func() (time.Duration, error) {
		var id string
		took, err := rig.Timed(func() (err error) { id, err = start(); return err }, func() error { return b.Exec(id, "true") })
		if err != nil {
			return 0, err
		}
		return took, errors.Join(b.Exec(id, "bash", "-c", ": </dev/tcp/127.0.0.1/8000"), b.Remove(id), b.AwaitWarm(b.Config.Node.PoolSize+1))
	}
}
