package auth

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

// organisationState is what every call needs to know about its organisation.
type organisationState struct {
	deleted bool
	// calls and creates are nil if there is no limit.
	calls, creates *rate.Limiter
}

func (c *Checker) organisation(ctx context.Context, name string) (organisationState, error) {
	return c.organisations.get(name, func() (organisationState, error) {
		record, err := c.store.Organisation(ctx, name)
		old, rates := c.organisations.peek(name), record.GetOrganisation().GetRates()
		return organisationState{
			deleted: record == nil || record.GetDeleted(),
			calls:   updateLimiter(old.calls, rates.GetCallsPerSecond(), time.Second),
			creates: updateLimiter(old.creates, rates.GetCreatesPerMinute(), time.Minute),
		}, err
	})
}

// updateLimiter keeps the old limiter, and so what it has counted, unless the limit changed.
func updateLimiter(old *rate.Limiter, count uint32, period time.Duration) *rate.Limiter {
	if count == 0 {
		return nil
	}
	if old != nil && old.Burst() == int(count) {
		return old
	}
	return rate.NewLimiter(rate.Limit(float64(count)/period.Seconds()), int(count))
}

// limitCalls counts a call against its organisation's rate limit.
func (c *Checker) limitCalls(ctx context.Context, org, method string) error {
	if access[method]&noRateLimit != 0 || org == "" {
		return nil
	}
	state, err := c.organisation(ctx, org)
	if err != nil {
		return err
	}
	return consume(state.calls, 1, "calls a second")
}

// LimitCreates counts new sessions against their organisation's rate limit.
func (c *Checker) LimitCreates(ctx context.Context, org string, count uint32) error {
	state, err := c.organisation(ctx, org)
	if err != nil {
		return err
	}
	return consume(state.creates, int(count), "new sessions a minute")
}

// consume takes tokens from a limiter, or returns an error that says when to try again.
func consume(limiter *rate.Limiter, count int, unit string) error {
	if limiter == nil || limiter.AllowN(time.Now(), count) {
		return nil
	}
	limit := fmt.Sprintf("the organisation may make %d %s", limiter.Burst(), unit)
	if count > limiter.Burst() {
		return status.Errorf(codes.ResourceExhausted, "%s: ask for fewer at once", limit)
	}
	seconds := (float64(count) - limiter.Tokens()) / float64(limiter.Limit())
	wait := time.Duration(seconds*float64(time.Second)).Round(time.Millisecond) + time.Millisecond
	refusal, _ := status.Newf(codes.ResourceExhausted, "%s: try again in %s", limit, wait).
		WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)}) // A RetryInfo always encodes.
	return refusal.Err()
}
