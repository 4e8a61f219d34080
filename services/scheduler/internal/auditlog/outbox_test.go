package auditlog

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestConcurrentSchedulersCollectEachRecordOnce(t *testing.T) {
	r := newRig(t)
	r.credentials.outbox = upTo(50)
	var group errgroup.Group
	for range 4 {
		group.Go(func() error { return r.scheduler().collectAll(r.ctx) })
	}
	require.NoError(t, group.Wait())
	assert.Empty(t, r.credentials.outbox)
	assert.Equal(t, upTo(50), ports(r.all()))
	assert.Empty(t, r.verify("").GetProblems())
}

func TestARecordIsNotAppendedAgainAfterALostAcknowledgement(t *testing.T) {
	r := newRig(t)
	r.credentials.outbox, r.credentials.failsAfter = upTo(3), 1
	require.Error(t, r.collectAll(r.ctx))
	require.EqualValues(t, 1, r.inRedis())
	require.Len(t, r.credentials.outbox, 3)

	r.credentials.failsAfter = 0
	require.NoError(t, r.scheduler().collectAll(r.ctx))
	assert.Equal(t, upTo(3), ports(r.all()))
}

func TestAFullLogRefusesChangesAndLeavesRecordsInTheOutbox(t *testing.T) {
	r := newRig(t)
	change := func(role coppicev1.Role) error {
		return r.WithOutbox(r.ctx, r.org, &coppicev1.Caller{Role: role}, func() error {
			r.added++
			r.credentials.outbox = append(r.credentials.outbox, r.added)
			return nil
		})
	}
	r.add(80)
	for _, role := range []coppicev1.Role{coppicev1.Role_ROLE_DEVELOPER, coppicev1.Role_ROLE_ADMIN} {
		var err error
		for attempts := 0; err == nil && attempts < capacity; attempts++ {
			err = change(role)
		}
		require.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.EqualValues(t, share(&coppicev1.AuditRecord{Caller: &coppicev1.Caller{Role: role}}, required), r.added)
	}

	r.credentials.outbox = append(r.credentials.outbox, capacity+1)
	require.Equal(t, codes.ResourceExhausted, status.Code(r.collectAll(r.ctx)))
	require.NoError(t, r.archiveDue(r.ctx, r.org))
	assert.Equal(t, upTo(capacity+1), ports(r.all()))
}

func TestRunCollectsAndArchivesInTheBackground(t *testing.T) {
	r := newRig(t)
	r.add(3)
	r.credentials.outbox = []uint32{4}
	restarted := r.scheduler()
	restarted.archiveAfter = 500 * time.Millisecond
	ctx, stop := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { restarted.Run(ctx) })

	require.Eventually(t, func() bool {
		s, err := r.state(r.ctx, r.org)
		return err == nil && s.mark.GetSequence() == 4 && len(restarted.due.Before(time.Now().Add(time.Hour))) == 0
	}, time.Minute, 20*time.Millisecond)
}
