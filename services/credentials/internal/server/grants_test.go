package server_test

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (s *service) authority() string {
	answer, err := s.GetAuthority(s.ctx, &credentialsv1.GetAuthorityRequest{WithKey: true})
	assert.NoError(s, err)
	_, err = tls.X509KeyPair(answer.GetCertificatePem(), answer.GetKeyPem())
	assert.NoError(s, err)
	return string(answer.GetCertificatePem())
}

func TestThereIsOneAuthority(t *testing.T) {
	d := newDeployment(t)
	services, answers := []*service{d.start(), d.start()}, make([]string, 8)
	var askers sync.WaitGroup
	for i := range answers {
		askers.Go(func() { answers[i] = services[i%2].authority() })
	}
	askers.Wait()
	for _, answer := range answers {
		require.Equal(t, answers[0], answer)
	}
	d.requireNotInRedis("CERTIFICATE", "PRIVATE KEY")

	path := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(path, []byte(answers[0]), 0o600))
	testbed.Run(t, "openssl", "verify", "-x509_strict", "-check_ss_sig", "-attime", fmt.Sprint(time.Now().AddDate(20, 0, 0).Unix()), "-CAfile", path, path)

	require.NoError(t, d.db.Redis.FlushAll(d.ctx).Err())
	require.Equal(t, answers[0], services[0].authority())
	d.vault.down.Store(true)
	public, err := services[1].GetAuthority(d.ctx, &credentialsv1.GetAuthorityRequest{})
	require.NoError(t, err)
	require.Equal(t, answers[0], string(public.GetCertificatePem()))
	require.Empty(t, public.GetKeyPem())
}

func (s *service) note(key string) string {
	answer, err := s.GetNote(s.ctx, &credentialsv1.GetNoteRequest{Subject: subject, Key: key})
	require.NoError(s, err)
	return string(answer.GetValue())
}

func TestNotesBelongToALineage(t *testing.T) {
	d := newDeployment(t)
	s := d.start()
	put := func(key, value string, ifAbsent bool) (string, error) {
		answer, err := s.PutNote(d.ctx, &credentialsv1.PutNoteRequest{
			Subject: &credentialsv1.Subject{Organisation: org, LineageId: "root", SessionId: "sibling"}, Key: key, Value: []byte(value), IfAbsent: ifAbsent,
		})
		return string(answer.GetValue()), err
	}
	for _, step := range []struct {
		value    string
		ifAbsent bool
		kept     string
	}{{"", true, ""}, {"cookie one", true, ""}, {"cookie two", false, "cookie two"}} {
		kept, err := put("jar of login.test", step.value, step.ifAbsent)
		require.NoError(t, err)
		require.Equal(t, step.kept, kept)
	}
	require.Equal(t, "cookie two", d.start().note("jar of login.test"))
	d.requireNotInRedis("notes", "cookie", "login.test")
	for _, stranger := range []*credentialsv1.Subject{{Organisation: org, LineageId: "other"}, {Organisation: "rival", LineageId: "root"}} {
		_, err := s.GetNote(d.ctx, &credentialsv1.GetNoteRequest{Subject: stranger, Key: "jar of login.test"})
		requireCode(t, codes.NotFound, err)
	}

	large := strings.Repeat("x", 16<<10)
	_, err := put("large", large+"x", false)
	requireCode(t, codes.InvalidArgument, err)
	count := 0
	for err = nil; err == nil && count < 3000; count++ {
		_, err = put(fmt.Sprint(count), large, false)
	}
	requireCode(t, codes.ResourceExhausted, err)
	require.InDelta(t, 2048, count, 10)
	_, err = put("0", large, false)
	require.NoError(t, err, "a full lineage can still replace a note")
}

// audited returns every page of the records that pass a filter.
func (s *service) audited(filter string) (records []*coppicev1.AuditRecord) {
	for request := parse(s.T, &coppicev1.ListAuditRecordsRequest{}, filter); ; {
		page, err := s.ListAuditRecords(s.ctx, request)
		require.NoError(s, err)
		records = append(records, page.GetRecords()...)
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			return records
		}
	}
}

func TestTheAuditLogIsFilteredPagedAndBounded(t *testing.T) {
	d := newDeployment(t)
	d.settings.Credentials.AuditRecords = 2000
	s, start := d.start(), time.Now().Truncate(time.Second).Add(-time.Hour)
	batch := &credentialsv1.AuditRequest{Organisation: org, BatchId: "one"}
	for i := range 1000 {
		batch.Records = append(batch.Records, &coppicev1.AuditRecord{
			Time: timestamppb.New(start.Add(time.Duration(i) * time.Second)), Port: uint32(i),
			SessionId: fmt.Sprint("s", i%10), Host: fmt.Sprint("h", i%4), Secrets: []string{fmt.Sprint("K", i%5)},
			Action: coppicev1.AuditAction_AUDIT_ACTION_REQUEST, Decision: &coppicev1.Decision{Verdict: coppicev1.Verdict(1 + i%2)},
		})
	}
	batch.Records[0].Path = "/" + strings.Repeat("é", 50_000)
	for range 2 {
		_, err := s.Audit(d.ctx, batch)
		require.NoError(t, err)
	}
	s.set(described("TOKEN", parse(t, &coppicev1.Scope{}, `user: "ann"`)), "the value")

	all := s.audited(`page_size: 7 action: AUDIT_ACTION_REQUEST`)
	require.Len(t, all, 1000)
	for i, r := range all {
		require.EqualValues(t, i, r.GetPort())
	}
	require.Less(t, len(all[0].GetPath()), 600)
	require.Equal(t, "ann", s.audited(`action: AUDIT_ACTION_SET_SECRET`)[0].GetScope().GetUser())
	for filter, count := range map[string]int{
		`session: "s3"`: 100, `host: "H1"`: 250, `secret: "K2"`: 200, `verdict: VERDICT_DENY`: 500, `session: "s3" host: "h1"`: 50,
		fmt.Sprintf(`start_time {seconds: %d}`, start.Unix()+900): 101,
	} {
		require.Len(t, s.audited(filter), count, filter)
	}
	_, err := s.ListAuditRecords(d.ctx, &coppicev1.ListAuditRecordsRequest{PageToken: "+"})
	requireCode(t, codes.InvalidArgument, err)

	for i := range 4 {
		batch.BatchId = fmt.Sprint(i)
		response, err := s.Audit(d.ctx, batch)
		require.NoError(t, err)
		require.True(t, response.GetFull())
	}
	require.Len(t, s.audited(`page_size: 1000`), 1600)
	s.remove("TOKEN", parse(t, &coppicev1.Scope{}, `user: "ann"`))
	require.Len(t, s.audited(`key: "the key"`), 2)

	for _, forged := range []string{`action: AUDIT_ACTION_CALL`, `action: AUDIT_ACTION_REQUEST caller {}`, `action: AUDIT_ACTION_REQUEST administrative: true`} {
		_, err := s.Audit(d.ctx, &credentialsv1.AuditRequest{Organisation: org, Records: []*coppicev1.AuditRecord{parse(t, &coppicev1.AuditRecord{}, forged)}})
		requireCode(t, codes.InvalidArgument, err)
	}
}

func TestMigratingBetweenTwoVaultsOfOnePlugin(t *testing.T) {
	d := newDeployment(t)
	s := d.start()
	authority := s.authority()
	for _, name := range []string{"KEPT", "ROTATED", "REVOKED"} {
		s.set(described(name, nil), "old value")
	}
	_, err := s.PutNote(d.ctx, &credentialsv1.PutNoteRequest{Subject: subject, Key: "k", Value: []byte("note")})
	require.NoError(t, err)
	wrapped, err := s.WrapKey(d.ctx, &credentialsv1.WrapKeyRequest{Key: []byte("data key")})
	require.NoError(t, err)
	s.stop()

	old := d.vault
	d.vault = newVault(t)
	s = d.start()
	_, err = s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
	require.ErrorContains(t, err, "credentials.previous_vault")
	s.stop()

	s = d.start(old)
	s.set(described("ROTATED", nil), "new value")
	s.remove("REVOKED", nil)
	want := []string{"KEPT=old value", "ROTATED=new value"}
	require.Equal(t, want, s.watch(subject, "KEPT", "ROTATED", "REVOKED").next())
	for _, moved := range []uint32{1, 0} {
		result, err := s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
		require.NoError(t, err)
		require.Equal(t, []uint32{4, 3 * moved, 1, moved},
			[]uint32{result.GetSecrets().GetTotal(), result.GetSecrets().GetMoved(), result.GetKeys().GetTotal(), result.GetKeys().GetMoved()})
	}
	rewrapped, err := s.RewrapKey(d.ctx, &credentialsv1.RewrapKeyRequest{WrappedKey: wrapped.GetWrappedKey()})
	require.NoError(t, err)
	d.eventuallyHolds(old, 1)
	s.stop()

	s = d.start()
	require.Equal(t, want, s.watch(subject, "KEPT", "ROTATED", "REVOKED").next())
	require.Equal(t, authority, s.authority())
	require.Equal(t, "note", s.note("k"))
	key, err := s.UnwrapKey(d.ctx, &credentialsv1.UnwrapKeyRequest{WrappedKey: rewrapped.GetWrappedKey()})
	require.NoError(t, err)
	require.Equal(t, "data key", string(key.GetKey()))
}
