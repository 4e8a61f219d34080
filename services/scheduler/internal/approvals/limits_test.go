//go:build long

package approvals

import (
	"context"
	"crypto/rand"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/testbed"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/audit"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/approvalstore"
)

const org = "acme"

type discardLog struct {
	audit.Appender
}

func (discardLog) Append(context.Context, *gatewayv1.AddRecordsRequest) (bool, error) {
	return false, nil
}

func newService(t *testing.T) *Service {
	db, err := store.Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	records := audit.NewRecorder(discardLog{})
	t.Cleanup(records.Close)
	return &Service{store: approvalstore.Store{Store: db}, audit: records}
}

func TestTheLimitsOfPendingApprovals(t *testing.T) {
	s := newService(t)
	ask := func(session int) *waiter {
		w := &waiter{Request: Request{Session: &coppicev1.Session{Id: fmt.Sprint(session)}}, digest: rand.Text()}
		require.NoError(t, s.transact(t.Context(), org, func(c *change) error { return w.poll(t.Context(), c) }))
		return w
	}
	first, err := s.store.Approval(t.Context(), org, ask(0).id)
	require.NoError(t, err)
	assert.WithinDuration(t, first.GetCreateTime().AsTime().Add(time.Hour), first.GetExpireTime().AsTime(), time.Minute)
	for i := 1; i < 256; i++ {
		require.Nil(t, ask(i/16).answer)
		if i == 15 {
			require.Equal(t, approval.LimitRule, ask(0).answer.GetRule())
		}
	}
	assert.Contains(t, ask(16).answer.GetReason(), "256 of an organisation's")
}

func TestTheLimitsOfSettledApprovals(t *testing.T) {
	s := newService(t)
	settle := func(age time.Duration) string {
		public := &coppicev1.Approval{Id: ids.Approval.New(), CreateTime: timestamppb.New(time.Now().Add(-age))}
		a := &approvalstore.Approval{Approval: public, Record: &recordv1.Approval{Approval: public}}
		for _, state := range []coppicev1.ApprovalState{pending, expired} {
			require.NoError(t, s.transact(t.Context(), org, func(c *change) error { return c.commitState(t.Context(), a, state, nil) }))
		}
		return a.GetId()
	}
	kept := func(id string) bool {
		require.NoError(t, s.prune(t.Context(), org))
		found, err := s.store.Approval(t.Context(), org, id)
		require.NoError(t, err)
		return found != nil
	}
	const week = 7 * 24 * time.Hour
	assert.False(t, kept(settle(week+time.Minute)))
	oldest := settle(week - 10*time.Minute)
	for range 999 {
		settle(0)
	}
	assert.True(t, kept(oldest))
	settle(0)
	assert.False(t, kept(oldest))
}
