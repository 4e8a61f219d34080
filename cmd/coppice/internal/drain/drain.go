// Package drain gets the sessions off a stack's node before it stops. On one machine they are
// suspended. In a fleet the schedulers move them.
package drain

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// leaveNotice is how long a scheduler may still place sandboxes on a node that has begun to
// leave.
const leaveNotice = 3 * time.Second

// Node moves or suspends every session of the stack's node, which must be running.
func Node(ctx context.Context, s *stack.Stack, conf config.Config) error {
	if conf.Fleet.Joined() {
		return LeaveFleet(ctx, s, false)
	}
	api, err := s.Connect(stack.OutageTimeout)
	if err != nil {
		return err
	}
	defer api.Close()
	return suspendAll(ctx, api, s.Logf)
}

// LeaveFleet waits until the schedulers have moved or suspended all of the node's sessions. With
// storeHistory, it also waits until they have uploaded the snapshots that only this node has.
func LeaveFleet(ctx context.Context, s *stack.Stack, storeHistory bool) (err error) {
	conn, err := rpc.Dial(s.Address(stack.Node))
	if err != nil {
		return err
	}
	defer conn.Close()
	own := nodev1.NewSandboxServiceClient(conn)
	defer func() {
		if err != nil {
			ctx, cancel := context.WithTimeout(context.Background(), stack.CallTimeout)
			defer cancel()
			_, _ = own.Leave(ctx, &nodev1.LeaveRequest{Cancel: true})
		}
	}()

	began := time.Now()
	for left, lastProgress := uint32(0), began; ; {
		var now *nodev1.GetStatusResponse
		if err := retry.WhileUnavailable(ctx, stack.OutageTimeout, func() (err error) {
			// Leave is repeated each round, because a node that restarts forgets it.
			if _, err = own.Leave(ctx, &nodev1.LeaveRequest{StoreHistory: storeHistory}); err == nil {
				now, err = own.GetStatus(ctx, &nodev1.GetStatusRequest{})
			}
			return err
		}); err != nil {
			return fmt.Errorf("the node does not answer: %s", status.Convert(err).Message())
		}
		described := now.GetStatus().GetNode()
		if described.GetSandboxes() != left {
			if left, lastProgress = described.GetSandboxes(), time.Now(); left > 0 {
				s.Logf("Waiting for %d sessions to be moved or suspended", left)
			}
		}
		switch {
		case left == 0 && time.Since(began) > leaveNotice && (!storeHistory || now.GetHandedOver()):
			return nil
		case min(time.Since(began), time.Since(described.GetReportTime().AsTime())) > stack.OutageTimeout:
			return fmt.Errorf("no scheduler has taken the node's %d sessions: %s", left, now.GetReportError())
		case time.Since(lastProgress) > suspendTimeout && left == 0:
			return errors.New("the node's sessions have left, but not all of its snapshots could be stored: see the schedulers' logs")
		case time.Since(lastProgress) > suspendTimeout:
			return fmt.Errorf("%d sessions could be neither moved nor suspended: see their events", left)
		}
		if err := stack.Sleep(ctx, roundInterval); err != nil {
			return err
		}
	}
}
