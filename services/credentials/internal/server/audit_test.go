package server_test

import (
	"encoding/hex"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

func (s *service) readOutbox(acknowledged string) *credentialsv1.ReadOutboxResponse {
	next, err := s.ReadOutbox(s.ctx, &credentialsv1.ReadOutboxRequest{Organisation: org, AcknowledgedId: acknowledged})
	require.NoError(s, err)
	return next
}

func (s *service) drainOutbox() (records []*coppicev1.AuditRecord) {
	for next := s.readOutbox(""); next.GetRecord() != nil; next = s.readOutbox(next.GetId()) {
		records = append(records, next.GetRecord())
	}
	return records
}

func TestARecordStaysInTheOutboxUntilItIsAcknowledged(t *testing.T) {
	d := newDeployment(t)
	s, scope := d.start(), parse(t, &coppicev1.Scope{}, `user: "ann"`)
	s.set(newSecret("TOKEN", scope), "the value")
	s.remove("TOKEN", scope)
	first := s.readOutbox("")
	assert.Equal(t, coppicev1.AuditAction_AUDIT_ACTION_SET_SECRET, first.GetRecord().GetAction())
	assert.Equal(t, "ann", first.GetRecord().GetScope().GetUser())
	assert.Equal(t, "the key", first.GetRecord().GetCaller().GetKeyId())
	assert.True(t, first.GetRecord().GetAdministrative())
	s.stop()

	s = d.start()
	require.Eventually(t, func() bool {
		list, _ := s.ListOutboxes(d.ctx, &credentialsv1.ListOutboxesRequest{})
		return slices.Contains(list.GetOrganisations(), org)
	}, timeout, 20*time.Millisecond)
	assert.Equal(t, first.GetId(), s.readOutbox("").GetId())
	second := s.readOutbox(first.GetId())
	assert.Equal(t, coppicev1.AuditAction_AUDIT_ACTION_DELETE_SECRET, second.GetRecord().GetAction())
	assert.Equal(t, second.GetId(), s.readOutbox(first.GetId()).GetId(), "a repeated acknowledgement deletes nothing")
	assert.Nil(t, s.readOutbox(second.GetId()).GetRecord())
}

func TestARecordThatWasChangedInTheOutboxBecomesAGap(t *testing.T) {
	s := newDeployment(t).start()
	s.set(newSecret("TOKEN", nil), "the value")
	key := database.OrgKey(org, "audit-outbox")
	forged := strings.Replace(s.db.Redis.LIndex(s.ctx, key, 0).Val(), "the key", "her key", 1)
	require.NoError(t, s.db.Redis.LPush(s.ctx, key, forged).Err())

	records := s.drainOutbox()
	require.Len(t, records, 2)
	assert.Equal(t, coppicev1.AuditAction_AUDIT_ACTION_GAP, records[0].GetAction())
	assert.Nil(t, records[0].GetCaller())
	assert.Equal(t, "the key", records[1].GetCaller().GetKeyId())
}

func TestOnlyTheSchedulersSocketServesKeysAndChanges(t *testing.T) {
	s := newDeployment(t).start()
	shared, err := rpc.Dial(s.sharedAddress, grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	require.NoError(t, err)
	defer shared.Close()
	_, err = credentialsv1.NewGrantServiceClient(shared).GetAuthority(s.ctx, &credentialsv1.GetAuthorityRequest{})
	require.NoError(t, err)
	_, err = credentialsv1.NewRecordKeyServiceClient(shared).GetAuditKey(s.ctx, &credentialsv1.GetAuditKeyRequest{})
	requireCode(t, codes.Unimplemented, err)
	_, err = coppicev1.NewSecretServiceClient(shared).DeleteSecret(s.ctx, &coppicev1.DeleteSecretRequest{Name: "TOKEN"})
	requireCode(t, codes.Unimplemented, err)
}

func TestTheAuditKeyAndTheAuthoritySurviveTheLossOfRedis(t *testing.T) {
	d := newDeployment(t)
	inUse := func() []string {
		s := d.start()
		defer s.stop()
		response, err := s.GetAuditKey(d.ctx, &credentialsv1.GetAuditKeyRequest{})
		require.NoError(t, err)
		require.Len(t, response.GetKey(), 32)
		return []string{string(response.GetKey()), s.authority()}
	}
	before := inUse()
	keys, err := d.vault.ListSecrets(d.ctx, &vaultv1.ListSecretsRequest{Prefix: "audit-key/"})
	require.NoError(t, err)
	require.Len(t, keys.GetNames(), 1, "the call and the start of the service create one key between them")

	// A service that died as it lost the race to create them left these, which sort first.
	for name, value := range map[string]record.Record{
		"audit-key/2": &credentialsv1.AuditKeyValue{Key: make([]byte, 32)},
		"authority/2": &credentialsv1.AuthorityValue{CertificatePem: []byte("unused")},
	} {
		data, err := record.Marshal(value)
		require.NoError(t, err)
		_, err = d.vault.PutSecret(d.ctx, &vaultv1.PutSecretRequest{Name: name, Value: data})
		require.NoError(t, err)
	}
	require.NoError(t, d.db.Redis.FlushAll(d.ctx).Err())
	require.Equal(t, before, inUse())

	// The vault of an earlier release has no choices, and gets them at the next start.
	for _, name := range []string{"chosen/audit-key", "chosen/authority"} {
		_, err = d.vault.DeleteSecret(d.ctx, &vaultv1.DeleteSecretRequest{Name: name})
		require.NoError(t, err)
	}
	require.Equal(t, before, inUse())
	require.NoError(t, d.db.Redis.FlushAll(d.ctx).Err())
	require.Equal(t, before, inUse())
}

var noteKeyRequest = &credentialsv1.GetNoteKeyRequest{Organisation: org, LineageId: "root", Name: "jar"}

func (s *service) noteKey() []string {
	response, err := s.GetNoteKey(s.ctx, noteKeyRequest)
	require.NoError(s, err)
	return []string{response.GetLineageDigest(), response.GetNameDigest(), hex.EncodeToString(response.GetKey())}
}

// Stored notes depend on this derivation.
func TestNoteKeysAreStable(t *testing.T) {
	s, dataKey := newDeployment(t).start(), make([]byte, 32)
	for i := range dataKey {
		dataKey[i] = byte(i)
	}
	wrapped, err := s.WrapKey(s.ctx, &credentialsv1.WrapKeyRequest{Organisation: org, Key: dataKey})
	require.NoError(t, err)
	require.NoError(t, s.db.GetOrCreate(s.ctx, database.OrgKey(org, "credential-key"), "record", &credentialsv1.DataKeyRecord{WrappedKey: wrapped.GetWrappedKey()}))
	require.Equal(t, []string{
		"08d43407619b502f2d70727c531d350d", "483e88b4e266e2a2cfef7f98f4b74d12", "34bc0448ed717cabf9db091808b4fc2d96621ac8be41b949e036fa1cd131726e",
	}, s.noteKey())
}
