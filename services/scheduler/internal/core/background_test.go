package core

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

// noOwnKeys is a credentials service at which no organisation has its own key.
type noOwnKeys struct {
	credentialsv1.OwnKeyServiceClient
}

func (noOwnKeys) ListOwnKeys(context.Context, *credentialsv1.ListOwnKeysRequest, ...grpc.CallOption) (*credentialsv1.ListOwnKeysResponse, error) {
	return &credentialsv1.ListOwnKeysResponse{}, nil
}

// addIdleOrganisation adds one with a policy and a suspended session, which has a distant deadline.
func (r *rig) addIdleOrganisation(name string) *store.Session {
	require.NoError(r.t, r.store.EnsureOrganisation(r.t.Context(), name))
	session := sessions.NewRecord(&coppicev1.Session{Organisation: name, State: state.Suspended, DeleteTime: timestamppb.New(time.Now().Add(time.Hour))})
	txn := r.store.Begin(name)
	txn.PutSession(session)
	policystore.Put(txn.Database(), &coppicev1.Policy{Name: "own"})
	require.NoError(r.t, txn.Commit(r.t.Context()))
	return session
}

// redisCommands returns how many commands Redis has run.
func (r *rig) redisCommands() float64 {
	info := r.store.Database().Redis.InfoMap(r.t.Context(), "stats")
	count, err := strconv.ParseFloat(info.Item("Stats", "total_commands_processed"), 64)
	require.NoError(r.t, err)
	return count
}

func TestIdleOrganisationsCostNoRedisCommands(t *testing.T) {
	t.Parallel()
	// One command a second for each organisation, by any loop or report, would be far over the limit.
	const organisations, commandsPerSecond = 1000, 120
	r := newRig(t)
	r.create(&coppicev1.CreateSessionRequest{})
	var last *store.Session
	for i := range organisations {
		last = r.addIdleOrganisation(fmt.Sprint("idle-", i))
	}
	go r.Run(t.Context())

	// The first attempts also count the reads that follow the writes above.
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		start, before := time.Now(), r.redisCommands()
		for range 2 {
			r.report()
			time.Sleep(loopInterval)
		}
		assert.Less(c, (r.redisCommands()-before)/time.Since(start).Seconds(), float64(commandsPerSecond))
	}, time.Minute, 500*time.Millisecond)

	last.DeleteTime = timestamppb.Now()
	txn := r.store.Begin(last.GetOrganisation())
	txn.PutSession(last)
	require.NoError(t, txn.Commit(t.Context()))
	require.Eventually(t, func() bool {
		used, err := r.store.Used(t.Context(), last.GetOrganisation(), "")
		return err == nil && used.GetSessions() == 0
	}, time.Minute, 20*time.Millisecond, "an idle organisation's deadline is still kept")
}

// startWithoutIndex runs a new scheduler whose store does not listen, so that its index stays empty.
func (r *rig) startWithoutIndex() {
	db, err := store.Open(r.redis)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = db.Close() })
	r.stop()
	r.start(db)
}

func TestASandboxThatTheIndexLacksKeepsItsLease(t *testing.T) {
	r := newFleetRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	home, _ := r.nodesOf(id)
	r.startWithoutIndex()
	require.Empty(t, r.store.Queues.Sandboxes.Organisations(home.id))
	assert.Len(t, r.reportFrom(home).GetOwned(), 1)

	require.NoError(t, r.fleet.SetDraining(t.Context(), home.id, true))
	assert.ErrorContains(t, r.Drainer.DeleteNode(t.Context(), &coppicev1.DeleteNodeRequest{Node: home.id}), "in use")
}

func TestAReportFindsAnOrganisationsOnlySandboxMissing(t *testing.T) {
	r := newRig(t)
	id := r.create(&coppicev1.CreateSessionRequest{})
	r.node.with(func() { clear(r.node.sandboxes) })
	r.report()
	r.awaitSession(id, func(s *store.Session) bool { return s.GetState() == state.Failed })
}

func TestTheSandboxOfAnUnknownOrganisationIsLeftAlone(t *testing.T) {
	r := newFleetRig(t)
	report := r.node.report()
	report.Sandboxes = []*nodev1.Sandbox{{Ref: &nodev1.SandboxRef{Organisation: "unknown", SessionId: "ses1", Generation: 1}}}
	answer, err := r.Reconciler.Report(t.Context(), report)
	require.NoError(t, err)
	assert.Equal(t, []string{"unknown"}, answer.GetUnreachableOrganisations())
	assert.Empty(t, answer.GetOwned())
}
