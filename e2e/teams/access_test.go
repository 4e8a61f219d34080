package teams

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/ids"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// expectedRoles lists who may call each method, following docs/teams.md. The letters are V for viewer,
// D developer, A approver, M admin, O operator, T a developer's session token, and P a developer
// who is limited to a project.
var expectedRoles = map[string]string{
	"VDAMOTP": `GetCaller RevokeKey GetSession GetSessionUsage ListSessions GetSnapshot FindSnapshot ListSnapshots GetProcess ListProcesses AttachProcess
		StatFile ListDirectory ReadFile WatchDirectory FlushWatch CloseTransfer DiffFiles WatchEvents ListAuditRecords ListApprovals GetApproval WatchApprovals`,
	"VDAMOP": `CreateLogin ListProjects GetTemplate ListTemplates GetPolicy ListPolicies TestPolicy GetCeiling ListSecrets`,
	"AMO":    `Approve Deny`,
	"VDAMO":  `GetOrganisation ListOrganisations ListUsage GetEncryption`,
	"DMOTP": `PauseSession ResumeSession SuspendSession RestoreSession RollbackSession UndoCommand CreateSnapshot MarkCommand StartProcess RunProcess
		SignalProcess WriteInput ResizeTerminal MakeDirectory MoveFile RemoveFile WriteFile WriteFiles OpenConnection ReadConnection WriteConnection CloseConnection`,
	"DMOP": `CreateSession ForkSession UpdateSession KeepSessionAlive DeleteSession DeleteSnapshot CreateSessionToken SetSecret DeleteSecret StartSignIn FinishSignIn`,
	"DMO":  `ImportTemplate CreateTemplate CopyTemplate TagTemplate DeleteTemplate`,
	"MO": `CreateKey ListKeys SetProject DeleteProject SetUser ListUsers DeleteUser SetPolicy DeletePolicy VerifyAuditLog
		SetCeiling DeleteCeiling GetApprovalSettings SetApprovalTimeout SetWebhook DeleteWebhook SetEncryptionKey RotateEncryptionKey UnsetEncryptionKey`,
	"O": `CreateOrganisation UpdateOrganisation DeleteOrganisation ListNodes CreateJoinToken RevokeJoinTokens DrainNode UndrainNode DeleteNode
		MigrateStorage RecoverSessions MigrateVault`,
	"": `RedeemLogin`,
}

// publicMethods reads the API's descriptors.
func publicMethods() (methods []protoreflect.MethodDescriptor) {
	protoregistry.GlobalFiles.RangeFilesByPackage("coppice.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			for j, all := 0, file.Services().Get(i).Methods(); j < all.Len(); j++ {
				methods = append(methods, all.Get(j))
			}
		}
		return true
	})
	return methods
}

// invoke calls any method, and returns its responses as JSON.
func (m member) invoke(method protoreflect.MethodDescriptor, request proto.Message) (answers string, _ error) {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	stream, err := m.Conn().NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name()))
	require.NoError(m.t, err)
	// If the call is refused, RecvMsg returns the error.
	_, _ = stream.SendMsg(request), stream.CloseSend()
	// That stream never ends, but sends its headers once it is accepted.
	if method.Name() == "WatchApprovals" {
		if header, _ := stream.Header(); header != nil {
			return "", nil
		}
	}
	for {
		answer := dynamicpb.NewMessage(method.Output())
		if err := stream.RecvMsg(answer); errors.Is(err, io.EOF) {
			return answers, nil
		} else if err != nil {
			return answers, err
		}
		answers += protojson.Format(answer)
	}
}

// requestFor builds a valid request that refers to resources with the given names.
func requestFor(method protoreflect.MethodDescriptor, names map[string]string) proto.Message {
	values := map[protoreflect.Name]string{
		"session": `"$SESSION"`, "snapshot": `"kept"`, "process_id": `"prc00000000000000000"`, "location": `{"path": "absent"}`, "destination": `"other"`,
		"port": `1`, "signal": `"SIGNAL_KILL"`, "update_mask": `"labels"`, "template": `"$NAME"`, "name": `"$NAME"`, "node": `"$NAME"`, "key_id": `"$KEY"`,
		"command": `{"args": ["true"]}`, "connection": `{"session_id": "$SESSION", "id": "con00000000000000000", "epoch": 1}`,
		"header": `{"session": "$SESSION", "location": {"path": "absent"}}`, "spec": `{"name": "$NAME"}`, "organisation": `"$ORG"`,
		"time": `"2020-01-01T00:00:00Z"`, "size": `{"rows": 1, "columns": 1}`, "approval_id": `"$APPROVAL"`, "from_snapshot": `"kept"`,
		"transfer_request_id": `"absent"`, "watch_request_id": `"absent"`, "files": `[{"path": "absent"}]`,
	}
	if method.Name() == "MarkCommand" {
		values["command"] = `"true"`
	}
	request := dynamicpb.NewMessage(method.Input())
	for i, fields := 0, method.Input().Fields(); i < fields.Len(); i++ {
		field, part := fields.Get(i), dynamicpb.NewMessage(method.Input())
		text := strings.NewReplacer("$SESSION", names["session"], "$NAME", names["name"], "$KEY", names["key"], "$ORG", names["org"], "$APPROVAL", names["approval"]).Replace(values[field.Name()])
		// A field of that name may have another type, and is then left out.
		if text != "" && protojson.Unmarshal(fmt.Appendf(nil, "{%q: %s}", field.Name(), text), part) == nil {
			proto.Merge(request, part)
		}
	}
	return request
}

func isMethodRefusal(err error) bool {
	return status.Code(err) == codes.PermissionDenied && strings.Contains(err.Error(), "this key may not call")
}

func TestEveryMethodWithEveryRole(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	tm.admin.coppice("project", "add", "web")
	callers := map[rune]member{
		'V': tm.viewer, 'D': tm.developer, 'A': tm.approver, 'M': tm.admin, 'O': tm.operator,
		'P': tm.key(&v1.CreateKeyRequest{Project: "web"}), 'T': tm.memberWith(tm.developer.coppice("key", "token", tm.developer.coppice("create"))),
	}
	stranger := tm.memberWith(apikey.New())
	for _, method := range publicMethods() {
		name, allowed, listed := string(method.Name()), "", false
		for who, names := range expectedRoles {
			if slices.Contains(strings.Fields(names), name) {
				allowed, listed = who, true
			}
		}
		if !assert.True(t, listed, "add %s to the expected roles", name) {
			continue
		}
		// The key is checked before the request, whose overlong id then keeps the call from running.
		request := dynamicpb.NewMessage(method.Input())
		if field := method.Input().Fields().ByName("request_id"); field != nil {
			request.Set(field, protoreflect.ValueOfString(strings.Repeat("x", 200)))
		}
		for letter, caller := range callers {
			_, err := caller.invoke(method, request)
			assert.Equal(t, strings.ContainsRune(allowed, letter), !isMethodRefusal(err), "%s by %c: %v", name, letter, err)
			assert.NotContains(t, []codes.Code{codes.Unimplemented, codes.Unauthenticated, codes.Internal}, status.Code(err), "%s by %c: %v", name, letter, err)
		}
		_, err := stranger.invoke(method, request)
		assert.Equal(t, codes.Unauthenticated, status.Code(err), name)
	}
}

func TestEveryMethodHidesOtherTenantsResources(t *testing.T) {
	t.Parallel()
	ours, theirs := newTeam(t), newTeam(t)
	owner, name := theirs.admin, "theirs-"+theirs.name
	owner.coppice("project", "add", name)
	owner.coppice("project", "add", "other")
	owner.coppice("user", "add", name)
	session := owner.coppice("create", "--name", name, "--project", name, "--disk-every", "never", "--full-every", "never")
	owner.coppice("snapshot", "--name", "kept", session)
	owner.coppice("template", "build", name, "--session", session, "--cold")
	require.NoError(t, errorOf(owner.Policies.SetPolicy(owner.ctx, &v1.SetPolicyRequest{Name: name, Source: "package coppice\ndecision := {\"verdict\": \"deny\"}"})))
	require.NoError(t, errorOf(owner.Secrets.SetSecret(owner.ctx, &v1.SetSecretRequest{Value: []byte("a long value"), Secret: &v1.Secret{
		Name: "THEIRS", Unbound: true, Scope: &v1.Scope{Within: &v1.Scope_Session{Session: session}},
	}})))
	present := map[string]string{"session": session, "name": name, "key": apikey.ID(theirs.viewer.secret), "org": theirs.name}
	absent := map[string]string{"session": ids.Session.New(), "name": "absent-name", "key": ids.Key.New(), "org": "absent-org"}
	before := owner.coppice("events", session)

	// compare checks that an outsider gets the same answer for a resource that exists as for one that does not.
	compare := func(who string, outsider member, sessionsOnly bool) {
		// Calls that create a resource with the same name go last, or lists would show it.
		methods, makes := publicMethods(), regexp.MustCompile("^(Set|Create|Import)")
		slices.SortStableFunc(methods, func(a, b protoreflect.MethodDescriptor) int {
			return len(makes.FindString(string(a.Name()))) - len(makes.FindString(string(b.Name())))
		})
		for _, method := range methods {
			request := requestFor(method, present)
			namesSession := strings.Contains(protojson.Format(request), session)
			answers, err := outsider.invoke(method, request)
			assert.NotRegexp(t, session+"|THEIRS", answers, "%s by %s", method.Name(), who)
			if !namesSession && sessionsOnly {
				continue
			}
			if !makes.MatchString(string(method.Name())) {
				assert.NotContains(t, answers, theirs.name, "%s by %s", method.Name(), who)
			}
			_, other := outsider.invoke(method, requestFor(method, absent))
			withoutNames := func(err error, names map[string]string) string {
				return strings.NewReplacer(names["session"], "?", names["name"], "?", names["key"], "?", names["org"], "?").Replace(fmt.Sprint(err))
			}
			assert.Equal(t, withoutNames(other, absent), withoutNames(err, present), "%s by %s", method.Name(), who)
			if namesSession {
				assert.NotEqual(t, codes.InvalidArgument, status.Code(err), "requestFor builds an invalid request for %s: %v", method.Name(), err)
			}
		}
	}
	compare("another organisation's admin", ours.admin, false)
	compare("another project's developer", theirs.key(&v1.CreateKeyRequest{Project: "other"}), true)
	compare("another session's token", theirs.memberWith(owner.coppice("key", "token", owner.coppice("create"))), true)
	assert.Equal(t, before, owner.coppice("events", session))
	assert.Contains(t, theirs.viewer.coppice("template", "ls"), name)
	for _, byName := range []member{ours.admin, ours.operator, theirs.key(&v1.CreateKeyRequest{Project: "other"})} {
		assert.Contains(t, byName.fails("inspect", name), "there is no session")
	}
}
