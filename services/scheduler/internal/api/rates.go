package api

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

// tenant is what each call needs to know of its organisation.
type tenant struct {
	gone bool
	// calls and creates are nil where there is no limit.
	calls, creates *rate.Limiter
}

func (b *Backend) tenant(ctx context.Context, org string) (tenant, error) {
	return b.tenants.get(org, func() (tenant, error) {
		r, err := b.Store.Organisation(ctx, org)
		old, rates := b.tenants.last(org), r.GetOrganisation().GetRates()
		return tenant{
			gone:  r == nil || r.GetDeleted(),
			calls: limiter(old.calls, rates.GetCallsPerSecond(), time.Second), creates: limiter(old.creates, rates.GetCreatesPerMinute(), time.Minute),
		}, err
	})
}

func limiter(old *rate.Limiter, count uint32, period time.Duration) *rate.Limiter {
	if count == 0 {
		return nil
	}
	if old != nil && old.Burst() == int(count) {
		return old
	}
	return rate.NewLimiter(rate.Limit(float64(count)/period.Seconds()), int(count))
}

// pace counts a call against its organisation's rate.
func (b *Backend) pace(ctx context.Context, method string) error {
	if access[method]&unpaced != 0 || organisation(ctx) == "" {
		return nil
	}
	org, err := b.tenant(ctx, organisation(ctx))
	if err != nil {
		return err
	}
	return take(org.calls, 1, "calls a second")
}

func (b *Backend) paceCreates(ctx context.Context, count uint32) error {
	org, err := b.tenant(ctx, organisation(ctx))
	if err != nil {
		return err
	}
	return take(org.creates, int(count), "new sessions a minute")
}

func take(limit *rate.Limiter, count int, what string) error {
	if limit == nil || limit.AllowN(time.Now(), count) {
		return nil
	}
	why := fmt.Sprintf("the organisation may make %d %s", limit.Burst(), what)
	if count > limit.Burst() {
		return status.Errorf(codes.ResourceExhausted, "%s: ask for fewer at once", why)
	}
	wait := time.Duration((float64(count)-limit.Tokens())/float64(limit.Limit())*float64(time.Second)).Round(time.Millisecond) + time.Millisecond
	refusal, _ := status.Newf(codes.ResourceExhausted, "%s: try again in %s", why, wait).WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)}) // It encodes.
	return refusal.Err()
}
