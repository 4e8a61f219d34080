package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// minReadyTime allows for importing the base template on a slow, busy disk.
	minReadyTime = 3 * time.Minute
	// quietTime is how long a wait goes on before it says what for.
	quietTime = 5 * time.Second
	// callTime bounds a call that only reads.
	callTime = 10 * time.Second

	noRetries = -1
)

// nodeTest says what a node still lacks.
type nodeTest func(*coppicev1.Node) error

func isReporting(*coppicev1.Node) error { return nil }

func isReady(n *coppicev1.Node) error {
	if !n.GetReady() {
		return fmt.Errorf("the node is not ready: %s", cmp.Or(n.GetProblem(), "it has not said why"))
	}
	return nil
}

func isWarm(n *coppicev1.Node) error {
	if n.GetReady() && n.GetWarmSandboxes() == 0 {
		return errors.New("the node has no warm sandbox yet")
	}
	return isReady(n)
}

// orFull also passes a node whose disk is full: it must come up all the same, or
// nothing could be deleted to make room.
func orFull(test nodeTest, reserve uint64) nodeTest {
	return func(n *coppicev1.Node) error {
		if n.GetFreeDiskBytes() < reserve && n.GetProblem() != "" {
			return nil
		}
		return test(n)
	}
}

// awaitNode waits for a report, made after since, that passes test. Redis keeps the
// reports of earlier runs. On a control host it waits for the API, and returns nil.
func (s *stack) awaitNode(ctx context.Context, since time.Time, readyTime time.Duration, test nodeTest) (*coppicev1.Node, error) {
	look, done, err := s.watchNode()
	if err != nil {
		return nil, err
	}
	defer func() { _ = done() }()

	began, said := time.Now(), ""
	for {
		found, lack := look(ctx, since)
		if lack == nil && found != nil {
			lack = test(found)
		}
		if lack == nil {
			return found, nil
		}
		if err := sleep(ctx, pollTime); err != nil {
			return nil, err
		}
		// Waiting mends no setting.
		if problem := found.GetProblem(); problem == rpc.WrongStorage || problem == rpc.ForeignStorage {
			return nil, lack
		}
		if time.Since(began) > readyTime {
			return nil, fmt.Errorf("gave up after %s, since %w; the logs are in %s", readyTime, lack, s.data("log"))
		}
		if time.Since(began) > quietTime && said != lack.Error() {
			said = lack.Error()
			s.say("Waiting: %s", said)
		}
	}
}

// nodeLook finds the stack's own node, if it has one, as reported after since.
type nodeLook func(ctx context.Context, since time.Time) (*coppicev1.Node, error)

func (s *stack) watchNode() (look nodeLook, done func() error, err error) {
	conf, err := s.effective()
	if err != nil {
		return nil, nil, err
	}
	if conf.Fleet.Joined() {
		conn, err := rpc.Dial(s.address(node))
		return func(ctx context.Context, since time.Time) (*coppicev1.Node, error) {
			return ownReport(ctx, nodev1.NewSandboxServiceClient(conn), since)
		}, conn.Close, err
	}
	api, err := s.connect(noRetries)
	return func(ctx context.Context, since time.Time) (*coppicev1.Node, error) {
		found, err := newestReport(ctx, api, since)
		if s.runs(conf, node) || (err != nil && !errors.Is(err, errNoReport)) {
			return found, err
		}
		return nil, nil
	}, api.Close, err
}

var errNoReport = errors.New("the node has not reported")

func ownReport(ctx context.Context, own nodev1.SandboxServiceClient, since time.Time) (*coppicev1.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, callTime)
	defer cancel()
	answer, err := own.GetStatus(ctx, &nodev1.GetStatusRequest{})
	if err != nil {
		return nil, errors.New("the node has not started")
	}
	found := answer.GetStatus().GetNode()
	if found.GetReportTime() == nil || found.GetReportTime().AsTime().Before(since) {
		return nil, fmt.Errorf("%w: %s", errNoReport, cmp.Or(answer.GetComplaint(), "no scheduler has answered"))
	}
	found.Problem = cmp.Or(found.GetProblem(), answer.GetComplaint())
	found.Ready = found.GetProblem() == ""
	return found, nil
}

func newestReport(ctx context.Context, api *client.Client, since time.Time) (*coppicev1.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, callTime)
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
