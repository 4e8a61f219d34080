package stack

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	parallelSuspends = 4
	// suspendAttempts allows for a passing failure, or a client that wakes a session.
	suspendAttempts = 3
	// suspendTime bounds one suspend, or a wait in which no session moves on.
	suspendTime = 15 * time.Minute
	roundPause  = 200 * time.Millisecond
)

// suspendAll returns once no session has a sandbox or is on its way to one, or
// says which do and why.
func suspendAll(ctx context.Context, api *client.Client, say func(string, ...any)) error {
	attempts, failures := map[string]int{}, map[string]error{}
	for moved := time.Now(); ; {
		awake, err := listAwake(ctx, api)
		if err != nil {
			return fmt.Errorf("list the sessions: %s", status.Convert(err).Message())
		}
		var due []string
		passing, stuck := 0, map[string]error{}
		for _, session := range awake {
			switch id, state := session.GetId(), session.GetState(); {
			case state != coppicev1.SessionState_SESSION_STATE_RUNNING && state != coppicev1.SessionState_SESSION_STATE_PAUSED:
				passing++
				stuck[id] = fmt.Errorf("it is still %s", enum.Name(state))
			case attempts[id] < suspendAttempts:
				attempts[id]++
				due = append(due, id)
			case failures[id] != nil:
				stuck[id] = failures[id]
			default:
				stuck[id] = errors.New("a client keeps waking it")
			}
		}
		if len(due) == 0 && (passing == 0 || time.Since(moved) > suspendTime) {
			var problems []error
			for _, id := range slices.Sorted(maps.Keys(stuck)) {
				problems = append(problems, fmt.Errorf("session %s could not be suspended: %w", id, stuck[id]))
			}
			return errors.Join(problems...)
		}
		if len(due) > 0 {
			maps.Copy(failures, suspendEach(ctx, api, due, say))
			moved = time.Now()
		}
		if err := sleep(ctx, roundPause); err != nil {
			return err
		}
	}
}

// suspendEach returns each session's error, or nil.
func suspendEach(ctx context.Context, api *client.Client, ids []string, say func(string, ...any)) map[string]error {
	var mu sync.Mutex
	results := map[string]error{}
	var group errgroup.Group
	group.SetLimit(parallelSuspends)
	for _, id := range ids {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, suspendTime)
			defer cancel()
			suspended, err := api.Sessions.SuspendSession(ctx, &coppicev1.SuspendSessionRequest{DiskFallback: true, ForShutdown: true, Session: id})
			mu.Lock()
			defer mu.Unlock()
			if results[id] = nil; err == nil {
				say("Suspended %s (%d of %d)", id, len(results), len(ids))
				if loss := suspended.GetSession().GetUnreportedLoss(); loss != nil {
					// A guest has had a part in the text.
					say("  %s", strings.Join(strings.FieldsFunc(loss.GetMessage(), unicode.IsControl), " "))
				}
			} else {
				results[id] = errors.New(status.Convert(err).Message())
				say("Could not suspend %s: %v", id, results[id])
			}
			return nil
		})
	}
	_ = group.Wait()
	return results
}

func listAwake(ctx context.Context, api *client.Client) ([]*coppicev1.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, suspendTime)
	defer cancel()
	var awake []*coppicev1.Session
	for session, err := range api.ListSessions(ctx, nil) {
		if err != nil {
			return nil, err
		}
		if state := session.GetState(); state != coppicev1.SessionState_SESSION_STATE_SUSPENDED && state != coppicev1.SessionState_SESSION_STATE_FAILED {
			awake = append(awake, session)
		}
	}
	return awake, nil
}
