package lifecycle

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/state"
)

// waitingOp is an operation whose only step takes some time.
type waitingOp struct {
	operation
	duration time.Duration
}

func (o waitingOp) steps(ctx context.Context) error { return rpc.Sleep(ctx, o.duration) }

func TestTheLimitOfAnOperation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		assert.NoError(t, runSteps(t.Context(), waitingOp{duration: time.Hour - time.Second}))
		assert.ErrorContains(t, runSteps(t.Context(), waitingOp{duration: time.Hour + time.Second}), "deadline exceeded")
	})
}

func TestEveryStoredKindOfOperationCanBeRun(t *testing.T) {
	for number, name := range recordv1.OperationKind_name {
		if number != 0 {
			assert.Contains(t, operations, state.Trigger(number), name)
			assert.NotEmpty(t, state.Trigger(number).String(), name)
		}
	}
}
