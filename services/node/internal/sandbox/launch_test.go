package sandbox_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
)

func TestFailedLaunchLeaksNothing(t *testing.T) {
	for _, op := range []fake.Op{fake.Reflink, fake.CreateNetwork, fake.CreateCgroup, fake.Listen, fake.Start} {
		t.Run(string(op), func(t *testing.T) {
			f := newEmptyFixture(t)
			f.Fail(op, errInjected)
			require.ErrorContains(t, f.launch(), "injected failure")
			assert.Empty(t, f.Resources())
		})
	}
}

func TestBindRefusesNewerGuestProtocol(t *testing.T) {
	f := newEmptyFixture(t)
	require.NoError(t, f.launch())
	f.guest.SetProtocol(2)
	require.ErrorContains(t, f.bind(), "upgrade the node")
	assert.Nil(t, f.sb.Ref())
}

func TestGuestErrorCannotPassForAFullDataDisk(t *testing.T) {
	f := newEmptyFixture(t)
	require.NoError(t, f.launch())
	f.Fail(fake.GuestBind, status.Error(codes.ResourceExhausted, "No space left on device"))
	err := f.bind()
	requireCode(t, codes.FailedPrecondition, err)
	assert.ErrorContains(t, err, "the guest daemon failed: its disk is full")
}

func TestBindIsRepeatedAfterADisconnect(t *testing.T) {
	f := newEmptyFixture(t)
	require.NoError(t, f.launch())
	f.Fail(fake.GuestBind, status.Error(codes.Unavailable, "disconnected"))
	require.NoError(t, f.bind())
}

func TestGatewayGetsOnlyNewerRules(t *testing.T) {
	f := newFixture(t)
	f.awaitEgress(true)
	require.NoError(t, f.sb.Configure(&gatewayv1.Rules{Revision: 3}, nil))
	require.NoError(t, f.sb.Configure(&gatewayv1.Rules{Revision: 2}, nil))
	assert.Equal(t, fake.Egress{Attached: true, RulesRevision: 3}, f.guest.Egress())

	f.RestartGateway()
	f.awaitEgress(true)
	assert.EqualValues(t, 3, f.guest.Egress().RulesRevision)
}

func TestOldRulesEndIfTheGatewayRefusesNewOnes(t *testing.T) {
	f := newFixture(t)
	f.awaitEgress(true)
	f.Fail(fake.ConfigureGateway, errInjected)
	require.NoError(t, f.sb.Configure(&gatewayv1.Rules{Revision: 2}, nil))
	assert.NotEqualValues(t, 1, f.guest.Egress().RulesRevision)
	f.awaitEgress(true)
	assert.EqualValues(t, 2, f.guest.Egress().RulesRevision)
}
