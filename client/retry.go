package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/reason"
	"github.com/coppice/coppice/internal/retry"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	defaultRetryFor   = time.Minute
	unreachedRetryFor = 2 * time.Second
	// shutdownRetryFor is the default after `coppice down`, since an upgrade or a reboot takes a while.
	shutdownRetryFor = time.Hour

	// firstOutageNotice keeps the restart of a service from being reported.
	firstOutageNotice = 5 * time.Second
	outageNoticeEvery = 10 * time.Second

	firstDelay = 20 * time.Millisecond
	maxDelay   = 500 * time.Millisecond
)

// withRetries calls attempt until it returns anything but UNAVAILABLE, or an outage has
// lasted too long. An attempt calls progressed to report that the last outage is over.
func (c *Client) withRetries(ctx context.Context, attempt func(ctx context.Context, progressed func()) error) (err error) {
	var current outage
	announced := shutdownFlag(ctx)
	ended := retry.Do(ctx, retry.Backoff{First: firstDelay, Max: maxDelay, Multiplier: 2}, func(resetDelay func()) bool {
		attemptCtx, cancel := context.WithCancel(ctx)
		err = attempt(attemptCtx, func() {
			if current.shutdown {
				announced.Store(false)
			}
			current = outage{}
			resetDelay()
		})
		cancel()
		if own, ok := err.(callerError); ok { //nolint:errorlint // attempts return it unwrapped
			err = own.error
			return false
		}
		if status.Code(err) != codes.Unavailable {
			return false
		}
		if reason.ShuttingDown.Explains(err) {
			announced.Store(true)
		}
		current.recordFailure(announced.Load())
		if final := c.giveUp(err, current); final != nil {
			err = final
			return false
		}
		current.report(ctx)
		return true
	})
	if ended != nil {
		return status.Errorf(status.FromContextError(ctx.Err()).Code(), "%v after: %s", ctx.Err(), status.Convert(err).Message())
	}
	return err
}

type shutdownKey struct{}

// shareShutdown returns a context whose calls all learn of a shutdown that one of them is told
// about. Input that is sent while Coppice is down then waits as long as the output stream does.
func shareShutdown(ctx context.Context) context.Context {
	return context.WithValue(ctx, shutdownKey{}, new(atomic.Bool))
}

func shutdownFlag(ctx context.Context) *atomic.Bool {
	if shared, ok := ctx.Value(shutdownKey{}).(*atomic.Bool); ok {
		return shared
	}
	return new(atomic.Bool)
}

// outage is a run of attempts that have ended in UNAVAILABLE.
type outage struct {
	start, nextNotice time.Time
	// shutdown is set if the server announced the outage as a shutdown.
	shutdown bool
}

func (o *outage) recordFailure(shutdown bool) {
	now := time.Now()
	if o.start.IsZero() {
		o.start, o.nextNotice = now, now.Add(firstOutageNotice)
	}
	if shutdown && !o.shutdown {
		o.shutdown, o.nextNotice = true, now
	}
}

func (o *outage) report(ctx context.Context) {
	if now := time.Now(); !now.Before(o.nextNotice) {
		o.nextNotice = now.Add(outageNoticeEvery)
		notifyWait(ctx, Wait{Shutdown: o.shutdown})
	}
}

// callerError marks the failure of a caller's reader or writer, which is never
// retried, even if it is itself a gRPC status.
type callerError struct{ error }

// giveUp returns the error to end a call with, or nil if it should be retried.
func (c *Client) giveUp(err error, current outage) error {
	limit, lasted := cmp.Or(c.config.RetryFor, defaultRetryFor), time.Since(current.start)
	if current.shutdown {
		limit = cmp.Or(c.config.RetryFor, shutdownRetryFor)
	}
	switch {
	case !c.reached.Load() && lasted >= min(limit, unreachedRetryFor):
		return status.Errorf(codes.Unavailable, "cannot reach Coppice at %s: start it with `sudo coppice up`, or check %s and %s (%s)",
			c.config.Addr, envAddr, envCAFile, status.Convert(err).Message())
	case lasted >= limit:
		return err
	}
	return nil
}

// onlyOnce is the option of a call whose caller repeats it.
type onlyOnce struct{ grpc.EmptyCallOption }

func (c *Client) retryUnary(ctx context.Context, method string, request, response any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if input, ok := request.(*coppicev1.WriteInputRequest); ok && input != nil && input.Offset == nil {
		// An append that is retried could be applied twice.
		return invoke(ctx, method, request, response, conn, options...)
	}
	if slices.Contains(options, grpc.CallOption(onlyOnce{})) {
		return invoke(ctx, method, request, response, conn, options...)
	}
	request = withRequestID(request.(proto.Message))
	return c.withRetries(ctx, func(ctx context.Context, _ func()) error {
		return invoke(ctx, method, request, response, conn, options...)
	})
}

// withRequestID fills in an empty request id on a copy, so that the caller can
// send the same message again as a new request.
func withRequestID(request proto.Message) proto.Message {
	message := request.ProtoReflect()
	field := message.Descriptor().Fields().ByName("request_id")
	if field == nil || message.Has(field) {
		return request
	}
	return withField(request, field.Name(), rand.Text())
}
