package fleet

import (
	"context"
	"math"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/mtls"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func certificateOf(t require.TestingT, host *stack.Stack, role mtls.Role) *mtls.Certificate {
	certificate, err := mtls.Load(filepath.Join(host.DataDir, "state", string(role), "identity.pem"))
	require.NoError(t, err)
	return certificate
}

// as connects to the schedulers as one of a node's services.
func as(t *testing.T, host *stack.Stack, role mtls.Role) *grpc.ClientConn {
	conn, err := certificateOf(t, host, role).Dial(mtls.Identity{Role: mtls.Scheduler}, host.Config.Fleet.Join...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func codeOf[Response any](_ Response, err error) codes.Code { return status.Code(err) }

func leastPrivilege(t *testing.T, w *testFleet, u user) {
	u.setSecret("GRANTED", "granted-value")
	u.setSecret("OTHER", "another-value")
	s := u.create("--secret", "GRANTED")
	home, stranger := w.nodes[s.get().GetNode()], w.nodes["a"]
	if home == stranger {
		stranger = w.nodes["b"]
	}
	secrets := func(conn *grpc.ClientConn) (*credentialsv1.WatchGrantsResponse, error) {
		ctx, cancel := context.WithCancel(u.ctx)
		defer cancel()
		watch, err := credentialsv1.NewGrantServiceClient(conn).WatchGrants(ctx, &credentialsv1.WatchGrantsRequest{
			Subject: &credentialsv1.Subject{Organisation: "default", SessionId: s.id}, Names: []string{"GRANTED", "OTHER"},
		})
		require.NoError(t, err)
		return watch.Recv()
	}
	key := func(conn *grpc.ClientConn) codes.Code {
		return codeOf(credentialsv1.NewKeyServiceClient(conn).WrapKey(u.ctx, &credentialsv1.WrapKeyRequest{Organisation: "default", Key: []byte{1}}))
	}
	granted, err := secrets(as(t, home.Stack, mtls.Gateway))
	require.NoError(t, err)
	require.Len(t, granted.GetGrants(), 1)
	assert.Equal(t, codes.OK, key(as(t, home.Stack, mtls.Snapshotter)))

	ticks := &nodev1.ReportTicksRequest{Node: home.id, Sandboxes: []*nodev1.SandboxTicks{{
		Ref: &nodev1.SandboxRef{Organisation: "default", SessionId: s.id, Generation: 1}, Ticks: []*nodev1.Tick{{Sequence: math.MaxUint64, Failure: "forged"}},
	}}}
	forged, err := nodev1.NewFleetServiceClient(as(t, stranger.Stack, mtls.Node)).ReportTicks(u.ctx, ticks)
	require.NoError(t, err)
	assert.Empty(t, forged.GetRecordedIds(), "a node has reported ticks in another's name")

	report := &nodev1.ReportRequest{Status: &nodev1.NodeStatus{Node: &v1.Node{Id: home.id}}}
	for what, code := range map[string]codes.Code{
		"another node's secrets":     codeOf(secrets(as(t, stranger.Stack, mtls.Gateway))),
		"secrets for a snapshotter":  codeOf(secrets(as(t, home.Stack, mtls.Snapshotter))),
		"the key of another's work":  key(as(t, stranger.Stack, mtls.Snapshotter)),
		"a key for a gateway":        key(as(t, home.Stack, mtls.Gateway)),
		"a report by a gateway":      codeOf(nodev1.NewFleetServiceClient(as(t, home.Stack, mtls.Gateway)).Report(u.ctx, report)),
		"a report in another's name": codeOf(nodev1.NewFleetServiceClient(as(t, stranger.Stack, mtls.Node)).Report(u.ctx, report)),
		"ticks from a snapshotter":   codeOf(nodev1.NewFleetServiceClient(as(t, home.Stack, mtls.Snapshotter)).ReportTicks(u.ctx, ticks)),
		"a tick of another's":        codeOf(nodev1.NewFleetServiceClient(as(t, stranger.Stack, mtls.Snapshotter)).Tick(u.ctx, &nodev1.TickRequest{Ref: &nodev1.SandboxRef{Organisation: "default", SessionId: s.id}})),
		"the gateway's key":          codeOf(credentialsv1.NewGrantServiceClient(as(t, home.Stack, mtls.Node)).GetAuthority(u.ctx, &credentialsv1.GetAuthorityRequest{WithKey: true})),
	} {
		assert.Equal(t, codes.PermissionDenied, code, what)
	}

	list := func(certificate *mtls.Certificate) codes.Code {
		conn, err := certificate.Dial(mtls.Identity{Role: mtls.Node, Node: home.id}, home.ip+":7422")
		require.NoError(t, err)
		defer conn.Close()
		return codeOf(nodev1.NewSandboxServiceClient(conn).GetStatus(u.ctx, &nodev1.GetStatusRequest{}))
	}
	assert.Equal(t, codes.OK, list(certificateOf(t, w.controls[0], mtls.Scheduler)))
	assert.Equal(t, codes.Unavailable, list(certificateOf(t, stranger.Stack, mtls.Node)), "one node has called another")

	require.NoError(t, s.suspend())
	assert.Equal(t, codes.PermissionDenied, codeOf(secrets(as(t, home.Stack, mtls.Gateway))))
	assert.Equal(t, codes.PermissionDenied, key(as(t, home.Stack, mtls.Snapshotter)))
}

func joining(t *testing.T, w *testFleet, u user) {
	token, fleet := u.coppice("node", "token"), w.controls[1].Config.Fleet.Listen
	host := newStack(t, stack.Options{Settings: map[string]any{"snapshotter.storage": w.storage, "node.pool_size": 0}})
	join := func(id, token string) error {
		host.Flags = []string{"--join", fleet, "--node-id", id, "--token", token}
		return host.Up()
	}
	brief := u.coppice("node", "token", "--ttl", "1ms")
	assert.ErrorContains(t, join("d", ""), "coppice node token")
	assert.ErrorContains(t, join("d", "cpj_nonsense"), "not a join token")
	assert.ErrorContains(t, join("d", brief), "expired")
	assert.ErrorContains(t, join("a", token), "the fleet has a node a")
	assert.ErrorContains(t, join("Not_A_Label", token), "cannot be a node's id")
	assert.ErrorContains(t, join("d", "cpj_"+strings.Repeat("0", 64)+token[68:]), "not of the fleet")

	host.Settings["snapshotter.storage"] = newBucket(t)
	assert.ErrorContains(t, join("d", token), "its storage is not the fleet's")
	host.Settings["snapshotter.storage"] = w.storage
	require.NoError(t, join("d", ""))

	u.coppice("node", "rm", "--force", "d")
	assert.NotContains(t, strings.Fields(u.coppice("node", "ls", "-q")), "d")
	assert.Equal(t, codes.PermissionDenied, codeOf(nodev1.NewMemberServiceClient(as(t, host, mtls.Node)).Renew(u.ctx, &nodev1.RenewRequest{})))
}

func renewal(t *testing.T, w *testFleet, u user) {
	holders := map[mtls.Role]*stack.Stack{mtls.Scheduler: w.controls[1]}
	for _, role := range mtls.NodeRoles {
		holders[role] = w.nodes["b"].Stack
	}
	// No certificate from the fleet's start lasts until then.
	until := w.began.Add(certificateLifetime + time.Second)
	eventually(t, func(c *assert.CollectT) {
		for role, host := range holders {
			assert.True(c, certificateOf(c, host, role).Expiry().After(until), role)
		}
	})
	u.create().requireIntact()
}
