package sessions

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/arch"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// updatable lists the fields that Session and UpdateSessionRequest have in common.
var updatable = []string{"labels", "annotations", "egress", "ingress", "snapshot_schedule", "undo", "on_crash", "idle_policy", "suspend_time", "delete_time", "size"}

// Update changes a session's settings, and returns once they are in effect in its sandbox.
func (m *Manager) Update(ctx context.Context, org string, req *coppicev1.UpdateSessionRequest) (*coppicev1.UpdateSessionResponse, error) {
	response := &coppicev1.UpdateSessionResponse{}
	// The size is changed first, because it is the only change that can fail after validation.
	if size := requestedSize(req); size != nil {
		_, receipt, err := m.Runner.Change(ctx, idempotency.KeyOf(org, req).Stage("size"), req.GetSession(), func(p *lifecycle.Plan, session *store.Session) error {
			// A trial on a copy validates the other changes.
			if err := m.applyUpdate(ctx, m.Store.Begin(org), store.NewSession(proto.CloneOf(session.Record)), req); err != nil {
				return err
			}
			return m.planResize(ctx, p, session, size, req.GetRestart())
		})
		if err != nil {
			return nil, err
		}
		response.ProcessesRestarted = receipt.GetProcessesRestarted()
	}
	changed, _, err := m.change(ctx, org, req, func(p *lifecycle.Plan, session *store.Session) error {
		if err := m.applyUpdate(ctx, p.Txn, session, req); err != nil {
			return err
		}
		session.Record.RulesRevision++
		snapshots.ScheduleUpload(session)
		p.Txn.PutSession(session)
		state.AddEvent(p.Txn, session, &coppicev1.Event{Type: coppicev1.EventType_EVENT_TYPE_UPDATED})
		return nil
	})
	if err != nil {
		return nil, err
	}
	session, err := m.Store.AwaitSession(ctx, org, changed.GetId(), (*store.Session).Idle)
	if err != nil {
		return nil, err
	}
	response.Session = session.Session
	return response, m.Policies.Push(ctx, session)
}

// requestedSize returns the part of the request's size that its mask names, or nil.
func requestedSize(req *coppicev1.UpdateSessionRequest) *coppicev1.Size {
	named := &coppicev1.UpdateSessionRequest{}
	for _, field := range req.GetUpdateMask().GetPaths() {
		if field == "size" || strings.HasPrefix(field, "size.") {
			copyField(named.ProtoReflect(), req.ProtoReflect(), field)
		}
	}
	return named.GetSize()
}

func (m *Manager) planResize(ctx context.Context, p *lifecycle.Plan, session *store.Session, requested *coppicev1.Size, mayRestart bool) error {
	old := session.GetSize()
	size, err := FillSize(requested, old)
	restart := size.GetCpus() != old.GetCpus() || size.GetMemoryBytes() != old.GetMemoryBytes()
	switch {
	case err != nil || proto.Equal(size, old):
		return err
	case size.GetDiskBytes() < old.GetDiskBytes():
		return status.Errorf(codes.InvalidArgument, "the disk has %s, and can only grow", units.BytesSize(float64(old.GetDiskBytes())))
	case restart && !mayRestart:
		return status.Error(codes.FailedPrecondition, "a change of CPUs or memory needs a restart, which keeps the files and ends all processes: repeat the request with restart set")
	case restart || state.HasSandbox(session.GetState()):
		return p.Resize(ctx, session, size, restart)
	}
	// The disk grows when the session next starts. Some node must be able to run it then.
	session.Size = size
	p.Txn.PutSession(session)
	_, err = m.Fleet.Place(fleet.Requirements{Size: size, Architecture: arch.Of(session.Record.GetTemplate().GetArchitecture())})
	return err
}

// applyUpdate makes all the changes that the request names, except to the size.
func (m *Manager) applyUpdate(ctx context.Context, txn *store.Txn, session *store.Session, req *coppicev1.UpdateSessionRequest) error {
	if len(req.GetUpdateMask().GetPaths()) == 0 {
		return status.Error(codes.InvalidArgument, "update_mask is empty: name the settings to change")
	}
	before := proto.CloneOf(session.GetEgress())
	for _, field := range req.GetUpdateMask().GetPaths() {
		setting, _, _ := strings.Cut(field, ".")
		if _, err := fieldmaskpb.New(req, field); err != nil || !slices.Contains(updatable, setting) {
			return status.Errorf(codes.InvalidArgument, "%.80q cannot be updated: use %s, or a field of one", field, strings.Join(updatable, ", "))
		}
		switch setting {
		case "size":
		case "idle_policy":
			session.IdlePolicy = updateIdlePolicy(session.GetIdlePolicy(), req.GetIdlePolicy(), field)
		case "labels":
			txn.Relabel(session, req.GetLabels())
		default:
			copyField(session.ProtoReflect(), req.ProtoReflect(), field)
		}
		if deadline := map[string]*timestamppb.Timestamp{"suspend_time": req.GetSuspendTime(), "delete_time": req.GetDeleteTime()}[setting]; deadline != nil {
			if err := CheckDeadline(strings.TrimSuffix(setting, "_time"), deadline); err != nil {
				return err
			}
		}
	}
	if err := ApplyDefaults(session.Session, m.Defaults); err != nil {
		return err
	}
	// Only what is new is checked, so that a secret or policy that was deleted does not block other changes.
	added := slices.DeleteFunc(slices.Clone(session.GetEgress().GetSecrets()), func(name string) bool { return slices.Contains(before.GetSecrets(), name) })
	return m.Policies.CheckEgress(ctx, session, session.GetEgress().GetPolicy() != before.GetPolicy(), added)
}

// requestedIdlePolicy marks the times that a request has set as chosen.
func requestedIdlePolicy(requested *coppicev1.IdlePolicy) *coppicev1.IdlePolicy {
	pause, suspend := requested.GetPauseAfter(), requested.GetSuspendAfter()
	return &coppicev1.IdlePolicy{PauseAfter: pause, PauseChosen: pause != nil, SuspendAfter: suspend, SuspendChosen: suspend != nil}
}

// updateIdlePolicy returns the current policy with the requested times that one path of the mask names.
func updateIdlePolicy(current, requested *coppicev1.IdlePolicy, field string) *coppicev1.IdlePolicy {
	current, requested = cmp.Or(proto.CloneOf(current), &coppicev1.IdlePolicy{}), requestedIdlePolicy(requested)
	if field == "idle_policy" || strings.HasPrefix(field, "idle_policy.pause_after") {
		current.PauseAfter, current.PauseChosen = requested.GetPauseAfter(), requested.GetPauseChosen()
	}
	if field == "idle_policy" || strings.HasPrefix(field, "idle_policy.suspend_after") {
		current.SuspendAfter, current.SuspendChosen = requested.GetSuspendAfter(), requested.GetSuspendChosen()
	}
	return current
}

// copyField sets or clears the field at a dotted path, if there is such a field.
func copyField(to, from protoreflect.Message, field string) {
	name, rest, nested := strings.Cut(field, ".")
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
