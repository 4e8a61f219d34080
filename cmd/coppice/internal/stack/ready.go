package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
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

// awaitNode waits for a report, made after since, that passes test. Redis keeps
// the reports of earlier runs.
func (s *stack) awaitNode(ctx context.Context, since time.Time, readyTime time.Duration, test nodeTest) (*coppicev1.Node, error) {
	api, err := s.connect(noRetries)
	if err != nil {
		return nil, err
	}
	defer api.Close()

	began, said := time.Now(), ""
	for {
		found, lack := newestReport(ctx, api, since)
		if lack == nil {
			if lack = test(found); lack == nil {
				return found, nil
			}
		}
		if err := pause(ctx, pollTime); err != nil {
			return nil, err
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
		return nil, errors.New("the node has not reported")
	}
	return newest, nil
}
