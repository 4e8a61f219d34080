package approvalstore

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/internal/workqueue"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

func TestQueuesListTheOrganisationsWithWork(t *testing.T) {
	ctx := t.Context()
	db, err := store.Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	defer db.Close()
	s := Store{db}
	queues := s.NewQueues(time.Hour, 2)
	go db.Listen(ctx)

	commit := func(org string, change func(Txn)) {
		txn := s.Begin(org)
		change(txn)
		require.NoError(t, txn.Commit(ctx))
	}
	const pending, denied = coppicev1.ApprovalState_APPROVAL_STATE_PENDING, coppicev1.ApprovalState_APPROVAL_STATE_DENIED
	addApproval := func(org string, age time.Duration, states ...coppicev1.ApprovalState) {
		public := &coppicev1.Approval{Id: ids.Approval.New(), CreateTime: timestamppb.New(time.Now().Add(-age))}
		for _, public.State = range states {
			inbox, err := s.Inbox(ctx, org)
			require.NoError(t, err)
			commit(org, func(txn Txn) { txn.PutApproval(inbox, &Approval{public, &recordv1.Approval{Approval: public}}) })
		}
	}
	addApproval("idle", time.Minute, pending, denied)
	addApproval("waiting", time.Minute, pending)
	addApproval("aged", 2*time.Hour, pending, denied)
	for range 3 {
		addApproval("crowded", time.Minute, pending, denied)
	}
	commit("idle", func(txn Txn) { txn.PutMessage(&Message{Post: &recordv1.Post{}, ID: "m"}, time.Now().Add(time.Hour)) })
	commit("sending", func(txn Txn) { txn.PutMessage(&Message{Post: &recordv1.Post{}, ID: "m"}, time.Now()) })
	settings, err := s.ApprovalSettings(ctx, "sending")
	require.NoError(t, err)
	settings.Settings.Webhook = &coppicev1.Webhook{}
	commit("sending", func(txn Txn) { txn.PutApprovalSettings(settings) })

	due := func(queue *workqueue.Queue) []string { return slices.Sorted(slices.Values(queue.Before(time.Now()))) }
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Equal(c, []string{"waiting"}, due(queues.Open))
		assert.Equal(c, []string{"aged", "crowded"}, due(queues.Old))
		assert.Equal(c, []string{"sending"}, due(queues.Messages))
		assert.Equal(c, []string{"sending"}, due(queues.Webhooks))
	}, 30*time.Second, 20*time.Millisecond)
}
