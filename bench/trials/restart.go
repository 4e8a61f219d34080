package trials

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
)

const (
	watchers, watchedSessions = 1000, 20
	// counter keeps what it prints, to be compared with what the clients got.
	counter = `exec 3<> <(:); for ((i = 0; ; i++)); do echo $i; echo $i >>printed; [[ -e stop ]] && break; read -rt 0.5 -u 3; done`
)

// watcher is a client that follows a command.
type watcher struct {
	output bytes.Buffer

	mu sync.Mutex
	// attached is when its newest stream first answered.
	attached time.Time
}

// clientsAfterRestart kills the scheduler under many attached clients.
func clientsAfterRestart(b *rig.Bench) (_ []report.Comparison, err error) {
	var sessions, processes [watchedSessions]string
	for i := 0; i < watchedSessions && err == nil; i++ {
		if sessions[i], err = b.Subject(0, nil); err == nil {
			processes[i], err = b.Background(sessions[i], counter)
		}
	}
	if err := errors.Join(err, b.AwaitPool()); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(b.Ctx)
	defer cancel()
	var following errgroup.Group
	all := make([]watcher, watchers)
	for i := range all {
		following.Go(func() error { return all[i].follow(ctx, b, sessions[i%watchedSessions], processes[i%watchedSessions]) })
	}
	if _, err := awaitAttached(b, all, time.Time{}); err != nil {
		return nil, err
	}

	if err := b.Signal(b.Ctx, "scheduler", syscall.SIGKILL); err != nil {
		return nil, err
	}
	waits, err := awaitAttached(b, all, time.Now())
	for _, id := range sessions {
		err = errors.Join(err, b.Exec(id, "touch", "stop"))
	}
	if err != nil {
		return nil, err
	}
	if err := following.Wait(); err != nil {
		return nil, err
	}

	var printed [watchedSessions]bytes.Buffer
	for i, id := range sessions {
		err = errors.Join(err, b.ExecTo(&printed[i], id, "cat", "printed"))
	}
	var whole float64
	for i := range all {
		if bytes.Equal(all[i].output.Bytes(), printed[i%watchedSessions].Bytes()) {
			whole++
		}
	}
	c := report.Compare("clients", whole, "attached", watchers)
	c.Target, c.Reached = 1, new(whole == watchers)
	c.Note = fmt.Sprintf("back with every byte; from the kill, p50 %.0f ms, p95 %.0f, p99 %.0f", report.Percentile(waits, 50), report.Percentile(waits, 95), report.Percentile(waits, 99))
	return []report.Comparison{c}, err
}

// awaitAttached returns how long after a time each watcher was attached.
func awaitAttached(b *rig.Bench, all []watcher, since time.Time) ([]time.Duration, error) {
	waits := make([]time.Duration, len(all))
	return waits, stack.Eventually(b.Ctx, time.Minute, func() error {
		for i := range all {
			if waits[i] = all[i].lastAttached().Sub(since); waits[i] <= 0 {
				return fmt.Errorf("client %d is not attached", i)
			}
		}
		return nil
	})
}

func (w *watcher) follow(ctx context.Context, b *rig.Bench, session, process string) error {
	own, err := b.NewClient(grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, conn, method, options...)
			return answeredStream{stream, sync.OnceFunc(w.noteAttached)}, err
		}))
	if err != nil {
		return err
	}
	defer own.Close()
	_, err = own.Attach(ctx, session, process, nil, client.Streams{Stdout: &w.output})
	return err
}

func (w *watcher) noteAttached() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.attached = time.Now()
}

func (w *watcher) lastAttached() time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.attached
}

type answeredStream struct {
	grpc.ClientStream
	answered func()
}

func (s answeredStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err == nil {
		s.answered()
	}
	return err
}
