// Package health checks a running stack: its node, each service, its storage and its Redis.
package health

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// MinReadyTimeout is long enough to import the base template on a slow, busy disk.
	MinReadyTimeout = 3 * time.Minute
	// quietTime is how long WaitForNode waits before it prints what it is waiting for.
	quietTime = 5 * time.Second

	noRetries = -1
)

// Condition returns an error that says what a node still lacks, or nil.
type Condition func(*coppicev1.Node) error

// Reporting is met by any node that has reported.
func Reporting(*coppicev1.Node) error { return nil }

// Ready is met by a node that can start sandboxes.
func Ready(n *coppicev1.Node) error {
	if !n.GetReady() {
		return fmt.Errorf("the node is not ready: %s", cmp.Or(n.GetProblem(), "it has not said why"))
	}
	return nil
}

// Warm is met by a ready node that has a sandbox in its warm pool.
func Warm(n *coppicev1.Node) error {
	if n.GetReady() && n.GetWarmSandboxes() == 0 {
		return errors.New("the node has no warm sandbox yet")
	}
	return Ready(n)
}

// OrDiskFull also accepts a node with less than reserve bytes free. Such a node must still come
// up, or nothing could be deleted to make room.
func OrDiskFull(want Condition, reserve uint64) Condition {
	return func(n *coppicev1.Node) error {
		if n.GetFreeDiskBytes() < reserve && n.GetProblem() != "" {
			return nil
		}
		return want(n)
	}
}

// WaitForNode waits until the stack's node meets a condition. It ignores reports from before
// since, because Redis keeps those of earlier runs. On a control host, which has no node, it
// waits for the API and returns nil.
func WaitForNode(ctx context.Context, s *stack.Stack, since time.Time, timeout time.Duration, want Condition) (*coppicev1.Node, error) {
	find, done, err := newNodeFinder(s)
	if err != nil {
		return nil, err
	}
	defer func() { _ = done() }()

	began, printed := time.Now(), ""
	for {
		found, pending := find(ctx, since)
		if pending == nil && found != nil {
			pending = want(found)
		}
		if pending == nil {
			return found, nil
		}
		if err := stack.Sleep(ctx, stack.PollInterval); err != nil {
			return nil, err
		}
		// These are errors in the settings, which waiting will not fix.
		if problem := found.GetProblem(); problem == rpc.WrongStorage || problem == rpc.ForeignStorage {
			return nil, pending
		}
		if time.Since(began) > timeout {
			return nil, fmt.Errorf("gave up after %s, since %w; the logs are in %s", timeout, pending, s.DataPath("log"))
		}
		if time.Since(began) > quietTime && printed != pending.Error() {
			printed = pending.Error()
			s.Logf("Waiting: %s", printed)
		}
	}
}

// nodeFinder returns the stack's node if it has reported after since, or nil on a control host.
type nodeFinder func(ctx context.Context, since time.Time) (*coppicev1.Node, error)

func newNodeFinder(s *stack.Stack) (find nodeFinder, done func() error, err error) {
	conf, err := s.Config()
	if err != nil {
		return nil, nil, err
	}
	if conf.Fleet.Joined() {
		conn, err := rpc.Dial(s.Address(stack.Node))
		return func(ctx context.Context, since time.Time) (*coppicev1.Node, error) {
			return ownReport(ctx, nodev1.NewSandboxServiceClient(conn), since)
		}, conn.Close, err
	}
	api, err := s.Connect(noRetries)
	return func(ctx context.Context, since time.Time) (*coppicev1.Node, error) {
		found, err := newestReport(ctx, api, since)
		if s.Runs(conf, stack.Node) || (err != nil && !errors.Is(err, errNoReport)) {
			return found, err
		}
		return nil, nil
	}, api.Close, err
}

var errNoReport = errors.New("the node has not reported")

func ownReport(ctx context.Context, own nodev1.SandboxServiceClient, since time.Time) (*coppicev1.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, stack.CallTimeout)
	defer cancel()
	answer, err := own.GetStatus(ctx, &nodev1.GetStatusRequest{})
	if err != nil {
		return nil, errors.New("the node has not started")
	}
	found := answer.GetStatus().GetNode()
	if found.GetReportTime() == nil || found.GetReportTime().AsTime().Before(since) {
		return nil, fmt.Errorf("%w: %s", errNoReport, cmp.Or(answer.GetReportError(), "no scheduler has answered"))
	}
	found.Problem = cmp.Or(found.GetProblem(), answer.GetReportError())
	found.Ready = found.GetProblem() == ""
	return found, nil
}

func newestReport(ctx context.Context, api *client.Client, since time.Time) (*coppicev1.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, stack.CallTimeout)
	defer cancel()
	var newest *coppicev1.Node
	for found, err := range api.ListNodes(ctx, nil) {
		if err != nil {
			return nil, fmt.Errorf("the API does not answer: %s", status.Convert(err).Message())
		}
		if at := found.GetReportTime().AsTime(); at.After(since) {
			newest, since = found, at
		}
	}
	if newest == nil {
		return nil, errNoReport
	}
	return newest, nil
}

// CheckNode describes the stack's node, and fails unless it is ready.
func CheckNode(ctx context.Context, s *stack.Stack) (string, error) {
	find, done, err := newNodeFinder(s)
	if err != nil {
		return "", err
	}
	defer func() { _ = done() }()
	found, err := find(ctx, time.Time{})
	if err != nil {
		return "", fmt.Errorf("%w; the logs are in %s", err, s.DataPath("log"))
	}
	return fmt.Sprintf("ready on %s, with %d sandboxes in use and %d warm", found.GetIsolation(), found.GetSandboxes(), found.GetWarmSandboxes()),
		Ready(found)
}
