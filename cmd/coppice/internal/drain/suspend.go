package drain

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
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	parallelSuspends = 4
	// suspendAttempts allows for a transient failure, or for a client that wakes the session again.
	suspendAttempts = 3
	// suspendTimeout limits one suspend, and any wait in which no session makes progress.
	suspendTimeout = 15 * time.Minute
	roundInterval  = 200 * time.Millisecond
)

// suspendAll returns once no session has a sandbox or is starting one. Otherwise its error names
// the sessions that could not be suspended, and why.
func suspendAll(ctx context.Context, api *client.Client, logf func(string, ...any)) error {
	attempts, failures := map[string]int{}, map[string]error{}
	for lastProgress := time.Now(); ; {
		awake, err := listAwake(ctx, api)
		if err != nil {
			return fmt.Errorf("list the sessions: %s", status.Convert(err).Message())
		}
		var due []string
		inTransition, stuck := 0, map[string]error{}
		for _, session := range awake {
			switch id, state := session.GetId(), session.GetState(); {
			case state != coppicev1.SessionState_SESSION_STATE_RUNNING && state != coppicev1.SessionState_SESSION_STATE_PAUSED:
				inTransition++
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
		if len(due) == 0 && (inTransition == 0 || time.Since(lastProgress) > suspendTimeout) {
			var problems []error
			for _, id := range slices.Sorted(maps.Keys(stuck)) {
				problems = append(problems, fmt.Errorf("session %s could not be suspended: %w", id, stuck[id]))
			}
			return errors.Join(problems...)
		}
		if len(due) > 0 {
			maps.Copy(failures, suspendEach(ctx, api, due, logf))
			lastProgress = time.Now()
		}
		if err := stack.Sleep(ctx, roundInterval); err != nil {
			return err
		}
	}
}

// suspendEach returns each session's error, or nil.
func suspendEach(ctx context.Context, api *client.Client, ids []string, logf func(string, ...any)) map[string]error {
	var mu sync.Mutex
	results := map[string]error{}
	var group errgroup.Group
	group.SetLimit(parallelSuspends)
	for _, id := range ids {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, suspendTimeout)
			defer cancel()
			suspended, err := api.Sessions.SuspendSession(ctx, &coppicev1.SuspendSessionRequest{DiskFallback: true, ForShutdown: true, Session: id})
			mu.Lock()
			defer mu.Unlock()
			if results[id] = nil; err == nil {
				logf("Suspended %s (%d of %d)", id, len(results), len(ids))
				if loss := suspended.GetSession().GetUnreportedLoss(); loss != nil {
					// Part of the message comes from the guest, so control characters are removed.
					logf("  %s", strings.Join(strings.FieldsFunc(loss.GetMessage(), unicode.IsControl), " "))
				}
			} else {
				results[id] = errors.New(status.Convert(err).Message())
				logf("Could not suspend %s: %v", id, results[id])
			}
			return nil
		})
	}
	_ = group.Wait()
	return results
}

func listAwake(ctx context.Context, api *client.Client) ([]*coppicev1.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, suspendTimeout)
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
