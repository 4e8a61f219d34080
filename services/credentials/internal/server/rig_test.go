package server_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
	"github.com/coppice/coppice/services/credentials/internal/keyservice"
	"github.com/coppice/coppice/services/credentials/internal/oauth"
	"github.com/coppice/coppice/services/credentials/internal/server"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	org     = "acme"
	timeout = time.Minute
)

// deployment is a real Redis and a real vault, for any number of services.
type deployment struct {
	*testing.T
	ctx      context.Context
	redis    string
	db       *database.DB
	settings config.Config
	vault    *faultyVault
}

func newDeployment(t *testing.T) *deployment {
	t.Parallel()
	admin := &coppicev1.AuditRecord{Caller: &coppicev1.Caller{KeyId: "the key", Role: coppicev1.Role_ROLE_ADMIN}}
	ctx, cancel := context.WithTimeout(rpc.WithOrigin(rpc.WithOrganisation(t.Context(), org), admin), 2*timeout)
	t.Cleanup(cancel)
	d := &deployment{T: t, ctx: ctx, redis: testbed.Redis(t), settings: config.Default(), vault: newVault(t)}
	d.db = d.open()
	return d
}

func (d *deployment) open() *database.DB {
	db, err := database.Open(config.Redis{URL: d.redis})
	require.NoError(d, err)
	d.Cleanup(func() { db.Close() })
	return db
}

// faultyVault is the local plugin, which can be made to fail.
type faultyVault struct {
	vaultv1.VaultServiceClient
	down, readOnly, dropsReplies atomic.Bool
	// slow holds up reads while it is locked.
	slow                    sync.RWMutex
	reads, writes, refusals atomic.Int64
}

func newVault(t *testing.T) *faultyVault {
	pair, err := vaults.Start(config.Config{
		PluginDir: filepath.Dir(testbed.Bin(t, "coppice-vault-local")), Credentials: config.Credentials{StateDir: t.TempDir(), Vault: config.Plugin{Name: "local"}},
	})
	require.NoError(t, err)
	t.Cleanup(pair.Close)
	return &faultyVault{VaultServiceClient: pair.Current}
}

var errUnavailable = status.Error(codes.Unavailable, "unavailable")

func (v *faultyVault) GetSecret(ctx context.Context, req *vaultv1.GetSecretRequest, _ ...grpc.CallOption) (*vaultv1.GetSecretResponse, error) {
	v.reads.Add(1)
	v.slow.RLock()
	defer v.slow.RUnlock()
	if v.down.Load() {
		return nil, errUnavailable
	}
	return v.VaultServiceClient.GetSecret(ctx, req)
}

func (v *faultyVault) PutSecret(ctx context.Context, req *vaultv1.PutSecretRequest, _ ...grpc.CallOption) (*vaultv1.PutSecretResponse, error) {
	if v.down.Load() || v.readOnly.Load() {
		v.refusals.Add(1)
		return nil, errUnavailable
	}
	v.writes.Add(1)
	response, err := v.VaultServiceClient.PutSecret(ctx, req)
	if v.dropsReplies.Load() {
		v.refusals.Add(1)
		return nil, errUnavailable
	}
	return response, err
}

// awaitValueCount waits until the vault has so many secrets' values.
func (d *deployment) awaitValueCount(v *faultyVault, count int) {
	d.Helper()
	require.EventuallyWithT(d, func(t *assert.CollectT) {
		list, err := v.ListSecrets(d.ctx, &vaultv1.ListSecretsRequest{Prefix: "secrets/"})
		require.NoError(t, err)
		require.Len(t, list.GetNames(), count)
	}, timeout, 20*time.Millisecond)
}

// requireNotInRedis searches every key and value.
func (d *deployment) requireNotInRedis(present string, absent ...string) {
	require.NoError(d, d.db.Redis.ConfigSet(d.ctx, "rdbcompression", "no").Err())
	var all string
	for _, key := range d.db.Redis.Keys(d.ctx, "*").Val() {
		all += key + d.db.Redis.Dump(d.ctx, key).Val()
	}
	require.Contains(d, all, present)
	for _, text := range absent {
		require.NotContains(d, all, text)
	}
}

// service is one credentials service.
type service struct {
	*deployment
	coppicev1.SecretServiceClient
	credentialsv1.AuditOutboxServiceClient
	credentialsv1.RecordKeyServiceClient
	credentialsv1.OwnKeyServiceClient
	coppicev1.VaultServiceClient
	credentialsv1.GrantServiceClient
	credentialsv1.KeyServiceClient
	coppicev1.EncryptionServiceClient
	// sharedAddress is the socket of the gateway and the snapshotter.
	sharedAddress string
	stop          func()
}

func (d *deployment) start(previous ...*faultyVault) *service {
	pair := &vaults.Pair{Current: vaults.Vault{Name: "local", VaultServiceClient: d.vault}}
	for _, vault := range previous {
		pair.Previous = &vaults.Vault{Name: "local", VaultServiceClient: vault}
	}
	providers, err := oauth.NewProviders(d.settings.Gateway)
	require.NoError(d, err)
	d.settings.PluginDir, d.settings.Credentials.StateDir = filepath.Dir(testbed.Bin(d, "coppice-vault-local")), d.TempDir()
	connector, err := keyservice.NewConnector(d.settings)
	require.NoError(d, err)
	settings, db := d.settings.Credentials, d.open()
	settings.Listen = "unix:" + filepath.Join(testbed.Dir(d), "rpc.sock")
	settings.SchedulerListen = settings.Listen + "2"
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- server.Run(ctx, settings, db, pair, providers, connector) }()
	conn, err := rpc.Dial(settings.SchedulerListen, grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	require.NoError(d, err)
	stop := sync.OnceFunc(func() {
		conn.Close()
		cancel()
		assert.NoError(d, <-ended)
	})
	d.Cleanup(stop)
	return &service{d, coppicev1.NewSecretServiceClient(conn), credentialsv1.NewAuditOutboxServiceClient(conn),
		credentialsv1.NewRecordKeyServiceClient(conn), credentialsv1.NewOwnKeyServiceClient(conn), coppicev1.NewVaultServiceClient(conn),
		credentialsv1.NewGrantServiceClient(conn), credentialsv1.NewKeyServiceClient(conn), coppicev1.NewEncryptionServiceClient(conn), settings.Listen, stop}
}

func newSecret(name string, scope *coppicev1.Scope) *coppicev1.Secret {
	return &coppicev1.Secret{Name: name, Scope: scope, Bindings: []*coppicev1.Binding{{Host: "api.test"}}}
}

func (s *service) set(secret *coppicev1.Secret, value string) {
	s.Helper()
	_, err := s.SetSecret(s.ctx, &coppicev1.SetSecretRequest{RequestId: rand.Text(), Secret: secret, Value: []byte(value)})
	require.NoError(s, err)
}

func (s *service) remove(name string, scope *coppicev1.Scope) {
	s.Helper()
	_, err := s.DeleteSecret(s.ctx, &coppicev1.DeleteSecretRequest{Name: name, Scope: scope})
	require.NoError(s, err)
}

var subject = &credentialsv1.Subject{
	Organisation: org, SessionId: "child", Ancestors: []string{"parent", "root"}, LineageId: "root", Project: "web", User: "ann",
}

type watch struct {
	*testing.T
	grpc.ServerStreamingClient[credentialsv1.WatchGrantsResponse]
}

func (s *service) watch(subject *credentialsv1.Subject, names ...string) watch {
	stream, err := s.WatchGrants(s.ctx, &credentialsv1.WatchGrantsRequest{Subject: subject, Names: names})
	require.NoError(s, err)
	return watch{s.T, stream}
}

// next returns the next grants, as NAME=value.
func (w watch) next() (grants []string) {
	w.Helper()
	response, err := w.Recv()
	require.NoError(w, err)
	for _, grant := range response.GetGrants() {
		grants = append(grants, fmt.Sprintf("%s=%s", grant.GetSecret().GetName(), grant.GetValue()))
	}
	return grants
}

func requireCode(t *testing.T, code codes.Code, err error) {
	t.Helper()
	require.Equal(t, code, status.Code(err), "%v", err)
}
