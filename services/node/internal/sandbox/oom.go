package sandbox

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

const (
	// A guest may report a burst of maxKills, and then one kill every killInterval, so that it
	// cannot flood its organisation's events. A node report holds the last maxKills.
	maxKills     = 10
	killInterval = 10 * time.Second
	// firstPollDelay keeps the first poll from competing with a new session's first command.
	firstPollDelay = 100 * time.Millisecond
)

// watchOOMKills polls the guest for commands that it killed for lack of memory, and adds
// them to the node's reports, until the sandbox ends.
func (s *Sandbox) watchOOMKills() {
	_ = rpc.Sleep(s.lifetime, firstPollDelay)
	for polls := rate.NewLimiter(rate.Every(killInterval), maxKills); polls.Wait(s.lifetime) == nil; {
		request := &guestv1.WaitOutOfMemoryRequest{}
		if known := s.Status().GetOutOfMemoryKills(); len(known) > 0 {
			request.After = known[len(known)-1].GetNumber()
		}
		var response *guestv1.WaitOutOfMemoryResponse
		err := s.callAcrossReconnects(s.lifetime, func(ctx context.Context, guest guestv1.ControlServiceClient) (err error) {
			response, err = guest.WaitOutOfMemory(ctx, request)
			return err
		})
		if status.Code(err) == codes.Unimplemented {
			return // The session was restored with the last release's guest daemon.
		}
		if kill := response.GetKill(); kill.GetNumber() > request.GetAfter() {
			s.recordOOMKill(kill)
		}
	}
}

func (s *Sandbox) recordOOMKill(reported *guestv1.OutOfMemoryKill) {
	kill := &guestv1.OutOfMemoryKill{
		Number: reported.GetNumber(), Background: reported.GetBackground(),
		ProcessId: fmt.Sprintf("%.64s", reported.GetProcessId()), CommandLine: fmt.Sprintf("%.200s", reported.GetCommandLine()),
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.Err() != nil {
		return
	}
	kills := append(s.record.GetSandbox().GetOutOfMemoryKills(), kill)
	s.record.Sandbox.OutOfMemoryKills = kills[max(0, len(kills)-maxKills):]
	s.warnOnError("record an out-of-memory kill", s.saveLocked())
	s.host.RequestReport()
}
