//go:build long

package api

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/testbed"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/core"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/store/usagestore"
)

// fixture calls the API's handlers as the operator, on a real Redis.
type fixture struct {
	*Backend
	t   *testing.T
	ctx context.Context
	db  *database.DB
}

func newFixture(t *testing.T) fixture {
	t.Parallel()
	settings := config.Redis{URL: testbed.Redis(t)}
	db, err := database.Open(settings)
	require.NoError(t, err)
	records, err := store.Open(settings)
	require.NoError(t, err)
	require.NoError(t, records.EnsureOrganisation(t.Context(), auth.OperatorOrganisation))
	sessions := core.New(t.Context(), records, fleet.New(records, time.Minute, nil), core.Peers{}, config.Default().Scheduler)
	operator := &auth.Principal{Caller: &v1.Caller{Organisation: auth.OperatorOrganisation, Role: v1.Role_ROLE_ADMIN}}
	return fixture{&Backend{Store: records, Core: sessions}, t, withPrincipal(t.Context(), operator), db}
}

// fill writes count records, 500 in each transaction.
func (b fixture) fill(count int, write func(txn *store.Txn, i int)) {
	for i := 0; i < count; {
		txn := b.Store.Begin(auth.OperatorOrganisation)
		for end := min(i+500, count); i < end; i++ {
			write(txn, i)
		}
		require.NoError(b.t, txn.Commit(b.ctx))
	}
}

// requireRoomForOne checks that one more add succeeds, and that the next is refused.
func (b fixture) requireRoomForOne(message string, add func(name string) error) {
	b.t.Helper()
	require.NoError(b.t, add("last"))
	err := add("more")
	assert.Equal(b.t, codes.ResourceExhausted, status.Code(err))
	assert.ErrorContains(b.t, err, message)
}

func TestTheLimitOfOrganisations(t *testing.T) {
	b := newFixture(t)
	for i := range 9998 {
		require.NoError(t, b.Store.RegisterOrganisation(b.ctx, fmt.Sprint(i)))
	}
	b.requireRoomForOne("10000 organisations", func(name string) error {
		_, err := organisationService{Backend: b.Backend}.CreateOrganisation(b.ctx, &v1.CreateOrganisationRequest{Name: name})
		return err
	})
}

func TestTheLimitsOfUsersAndProjects(t *testing.T) {
	b := newFixture(t)
	b.fill(9999, func(txn *store.Txn, i int) {
		txn.PutUser(&v1.User{Name: fmt.Sprint(i)})
		txn.PutProject(&v1.Project{Name: fmt.Sprint(i)})
	})
	b.requireRoomForOne("10000 users", func(name string) error {
		_, err := teamService{Backend: b.Backend}.SetUser(b.ctx, &v1.SetUserRequest{Name: name})
		return err
	})
	b.requireRoomForOne("10000 projects", func(name string) error {
		_, err := teamService{Backend: b.Backend}.SetProject(b.ctx, &v1.SetProjectRequest{Name: name})
		return err
	})
}

func TestTheLimitOfKeys(t *testing.T) {
	b := newFixture(t)
	add := func(id string) error {
		return b.Store.Keys.Add(b.ctx, &recordv1.Key{Key: &v1.Key{Id: id, Organisation: auth.OperatorOrganisation}})
	}
	for i := range 9999 {
		require.NoError(t, add(fmt.Sprint(i)))
	}
	b.requireRoomForOne("10000 keys", func(name string) error {
		if err := (keyService{Backend: b.Backend}).makeRoomForKey(b.ctx, auth.OperatorOrganisation); err != nil {
			return err
		}
		return add(name)
	})
}

func TestTheLimitsOfEvents(t *testing.T) {
	b, id := newFixture(t), ids.Session.New()
	session := store.NewSession(&recordv1.Session{Session: &v1.Session{Id: id}})
	b.fill(100_300, func(txn *store.Txn, _ int) { txn.AddEvent(session, &v1.Event{SessionId: id}) })
	// Redis trims a stream by a hundred entries at a time.
	assert.InDelta(t, 100_050, b.db.Redis.XLen(b.ctx, database.OrgKey(auth.OperatorOrganisation, "events")).Val(), 50)
	assert.InDelta(t, 1050, b.db.Redis.XLen(b.ctx, database.OrgKey(auth.OperatorOrganisation, "events", id)).Val(), 50)

	oldest, err := b.Store.Events(b.ctx, auth.OperatorOrganisation, id, "")
	require.NoError(t, err)
	_, err = b.Store.Events(b.ctx, auth.OperatorOrganisation, id, oldest[0].GetCursor())
	require.NoError(t, err)
	b.fill(300, func(txn *store.Txn, _ int) { txn.AddEvent(session, &v1.Event{SessionId: id}) })
	_, err = b.Store.Events(b.ctx, auth.OperatorOrganisation, id, oldest[0].GetCursor())
	assert.ErrorContains(t, err, "no longer kept")
}

func TestTheLimitsOfUsage(t *testing.T) {
	b := newFixture(t)
	ages := []int{401, 399, 36, 34}
	b.fill(len(ages), func(txn *store.Txn, i int) {
		usagestore.Txn{Txn: txn}.AddUsage(time.Now().AddDate(0, 0, -ages[i]), float64(ages[i]), 0)
	})
	for period, want := range map[v1.UsagePeriod][]int{v1.UsagePeriod_USAGE_PERIOD_DAY: ages[1:], v1.UsagePeriod_USAGE_PERIOD_HOUR: ages[3:]} {
		listed, err := usageService{Backend: b.Backend}.ListUsage(b.ctx, &v1.ListUsageRequest{Period: period})
		require.NoError(t, err)
		var got []int
		for _, usage := range listed.GetUsage() {
			got = append(got, int(usage.GetCpuSeconds()))
		}
		assert.Equal(t, want, got)
	}
}

func TestARequestIDIsRememberedForADay(t *testing.T) {
	b := newFixture(t)
	b.fill(1, func(txn *store.Txn, _ int) { txn.PutReceipt("id", &recordv1.Receipt{}) })
	assert.InDelta(t, 24, b.db.Redis.TTL(b.ctx, database.OrgKey(auth.OperatorOrganisation, "receipt", "id")).Val().Hours(), 0.1)
}
