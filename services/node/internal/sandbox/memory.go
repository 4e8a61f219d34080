package sandbox

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

const (
	// A guest is asked for maxKills at once, and then for one every killInterval, so that
	// it cannot flood its organisation's events. A report holds the last maxKills.
	maxKills     = 10
	killInterval = 10 * time.Second
	// firstAskDelay keeps the call out of the way of a new session's first command.
	firstAskDelay = 100 * time.Millisecond
)

// watchMemory learns of the guest's out-of-memory kills for as long as the sandbox
// lives, and puts them in the node's reports.
func (s *Sandbox) watchMemory() {
	_ = rpc.Sleep(s.life, firstAskDelay)
	for asks := rate.NewLimiter(rate.Every(killInterval), maxKills); asks.Wait(s.life) == nil; {
		request := &guestv1.WaitOutOfMemoryRequest{}
		if known := s.Status().GetOutOfMemoryKills(); len(known) > 0 {
			request.After = known[len(known)-1].GetNumber()
		}
		var response *guestv1.WaitOutOfMemoryResponse
		err := s.channel.Call(s.life, func(ctx context.Context, conn *grpc.ClientConn) (err error) {
			response, err = guestv1.NewControlServiceClient(conn).WaitOutOfMemory(ctx, request)
			return err
		})
		if status.Code(err) == codes.Unimplemented {
			return // The session's memory holds an older daemon.
		}
		if kill := response.GetKill(); kill.GetNumber() > request.GetAfter() {
			s.recordKill(kill)
		}
	}
}

func (s *Sandbox) recordKill(told *guestv1.OutOfMemoryKill) {
	kill := &guestv1.OutOfMemoryKill{
		Number: told.GetNumber(), Background: told.GetBackground(),
		ProcessId: fmt.Sprintf("%.64s", told.GetProcessId()), CommandLine: fmt.Sprintf("%.200s", told.GetCommandLine()),
	}
	// Under busy, the sandbox's files cannot be removed while its record is written.
	s.busy.Lock()
	defer s.busy.Unlock()
	if s.life.Err() != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	kills := append(s.record.GetSandbox().GetOutOfMemoryKills(), kill)
	s.record.Sandbox.OutOfMemoryKills = kills[max(0, len(kills)-maxKills):]
	s.tolerate("record an out-of-memory kill", s.save())
	s.host.Notify()
}
