package fleet

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/mtls"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// notesAndRecords calls a scheduler as a gateway does: by the methods' current names, and by the
// names that the previous release's gateways use during a rolling upgrade.
func notesAndRecords(t *testing.T, w *testFleet, u user) {
	s := u.create()
	home, other := w.nodes[s.get().GetNode()], w.nodes["a"]
	if home == other {
		other = w.nodes["b"]
	}
	gateway, subject := as(t, home.Stack, mtls.Gateway), &credentialsv1.Subject{Organisation: "default", SessionId: s.id}
	const previous = "/coppice.credentials.v1.GrantService/"
	for host, methods := range map[string]struct{ put, get, audit string }{
		"current.test":  {gatewayv1.NoteService_PutNote_FullMethodName, gatewayv1.NoteService_GetNote_FullMethodName, gatewayv1.AuditLogService_AddRecords_FullMethodName},
		"previous.test": {previous + "PutNote", previous + "GetNote", previous + "Audit"},
	} {
		put := &gatewayv1.PutNoteRequest{Subject: subject, Key: "key", Value: []byte(host)}
		require.NoError(t, gateway.Invoke(u.ctx, methods.put, put, &gatewayv1.PutNoteResponse{}))
		get, note := &gatewayv1.GetNoteRequest{Subject: subject, Key: "key"}, &gatewayv1.GetNoteResponse{}
		require.NoError(t, gateway.Invoke(u.ctx, methods.get, get, note))
		assert.Equal(t, host, string(note.GetValue()))

		batch := &gatewayv1.AddRecordsRequest{Organisation: "default", Records: []*v1.AuditRecord{{Action: v1.AuditAction_AUDIT_ACTION_LOOKUP, SessionId: s.id, Host: host}}}
		require.NoError(t, gateway.Invoke(u.ctx, methods.audit, batch, &gatewayv1.AddRecordsResponse{}))
		assert.Contains(t, u.coppice("audit", s.id), host)

		for what, err := range map[string]error{
			"another node's note":      as(t, other.Stack, mtls.Gateway).Invoke(u.ctx, methods.get, get, note),
			"a note for a snapshotter": as(t, home.Stack, mtls.Snapshotter).Invoke(u.ctx, methods.get, get, note),
			"a record by a node":       as(t, home.Stack, mtls.Node).Invoke(u.ctx, methods.audit, batch, &gatewayv1.AddRecordsResponse{}),
		} {
			assert.Equal(t, codes.PermissionDenied, status.Code(err), what)
		}
	}
}
