package lifecycle

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Update changes a session's settings, and returns once its sandbox follows them.
func (m *Manager) Update(ctx context.Context, org string, req *coppicev1.UpdateSessionRequest) (*coppicev1.UpdateSessionResponse, error) {
	response, whole := &coppicev1.UpdateSessionResponse{}, newRequest(org, req)
	// The size goes first, since it alone can fail once it has been checked.
	if size := askedSize(req); size != nil {
		_, receipt, err := m.change(ctx, whole.part("size"), req.GetSession(), func(p *plan, session *store.Session) error {
			if err := m.applyUpdate(ctx, m.store.Begin(org), store.NewSession(proto.CloneOf(session.Record)), req); err != nil {
				return err
			}
			return m.planResize(ctx, p, session, size, req.GetRestart())
		})
		if err != nil {
			return nil, err
		}
		response.ProcessesRestarted = receipt.GetProcessesRestarted()
	}
	changed, _, err := m.change(ctx, whole, req.GetSession(), func(p *plan, session *store.Session) error {
		if err := m.applyUpdate(ctx, p.txn, session, req); err != nil {
			return err
		}
		session.Record.RulesRevision++
		uploadSoon(session)
		p.txn.PutSession(session)
		addEvent(p.txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_UPDATED})
		return nil
	})
	if err != nil {
		return nil, err
	}
	session, err := m.await(ctx, org, changed.GetId(), idle)
	if err != nil {
		return nil, err
	}
	response.Session = session.Session
	return response, m.pushRules(ctx, session)
}

// askedSize is the part of the request's size that its mask names, if any.
func askedSize(req *coppicev1.UpdateSessionRequest) *coppicev1.Size {
	named := &coppicev1.UpdateSessionRequest{}
	for _, path := range req.GetUpdateMask().GetPaths() {
		if path == "size" || strings.HasPrefix(path, "size.") {
			copyField(named.ProtoReflect(), req.ProtoReflect(), path)
		}
	}
	return named.GetSize()
}

// applyUpdate changes all that the request names, but for the size.
func (m *Manager) applyUpdate(ctx context.Context, txn *store.Txn, session *store.Session, req *coppicev1.UpdateSessionRequest) error {
	if len(req.GetUpdateMask().GetPaths()) == 0 {
		return status.Error(codes.InvalidArgument, "update_mask is empty: name the settings to change")
	}
	before := proto.CloneOf(session.GetEgress())
	for _, path := range req.GetUpdateMask().GetPaths() {
		setting, _, _ := strings.Cut(path, ".")
		if _, err := fieldmaskpb.New(req, path); err != nil || !slices.Contains(updatable, setting) {
			return status.Errorf(codes.InvalidArgument, "%.80q cannot be updated: use %s, or a field of one", path, strings.Join(updatable, ", "))
		}
		switch setting {
		case "size":
		case "idle_policy":
			session.IdlePolicy = updateIdlePolicy(session.GetIdlePolicy(), req.GetIdlePolicy(), path)
		case "labels":
			txn.Relabel(session, req.GetLabels())
		default:
			copyField(session.ProtoReflect(), req.ProtoReflect(), path)
		}
		if deadline := map[string]*timestamppb.Timestamp{"suspend_time": req.GetSuspendTime(), "delete_time": req.GetDeleteTime()}[setting]; deadline != nil {
			if err := checkDeadline(strings.TrimSuffix(setting, "_time"), deadline); err != nil {
				return err
			}
		}
	}
	if err := settle(session.Session, m.defaults); err != nil {
		return err
	}
	// A secret or policy that has gone since it was granted stops no other change.
	added := slices.DeleteFunc(slices.Clone(session.GetEgress().GetSecrets()), func(name string) bool { return slices.Contains(before.GetSecrets(), name) })
	return m.checkEgress(ctx, session, session.GetEgress().GetPolicy() != before.GetPolicy(), added)
}

// updatable holds the fields that Session and UpdateSessionRequest share.
var updatable = []string{"labels", "annotations", "egress", "ingress", "snapshot_schedule", "undo", "on_crash", "idle_policy", "suspend_time", "delete_time", "size"}

// copyField sets or clears the field at a dotted path, if there is one.
func copyField(to, from protoreflect.Message, path string) {
	name, rest, nested := strings.Cut(path, ".")
	target, source := to.Descriptor().Fields().ByName(protoreflect.Name(name)), from.Descriptor().Fields().ByName(protoreflect.Name(name))
	switch {
	case source == nil || (nested && source.Message() == nil):
	case nested:
		copyField(to.Mutable(target).Message(), from.Get(source).Message(), rest)
	case from.Has(source):
		to.Set(target, from.Get(source))
	default:
		to.Clear(target)
	}
}
