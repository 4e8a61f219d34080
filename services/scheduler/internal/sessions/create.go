package sessions

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/templatename"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Create starts a session from a template. actor is the id of the caller's key.
func (m *Manager) Create(ctx context.Context, org, actor string, req *coppicev1.CreateSessionRequest) (*store.Session, error) {
	return m.create(ctx, org, actor, req, func(txn *store.Txn) (*store.Template, error) { return txn.Template(ctx, req.GetTemplate()) })
}

// CreateFrom is Create from a template that is still being built.
func (m *Manager) CreateFrom(ctx context.Context, template *store.Template, actor string, req *coppicev1.CreateSessionRequest) (*store.Session, error) {
	return m.create(ctx, template.GetOrganisation(), actor, req, func(*store.Txn) (*store.Template, error) { return template, nil })
}

type findTemplate func(*store.Txn) (*store.Template, error)

func (m *Manager) create(ctx context.Context, org, actor string, req *coppicev1.CreateSessionRequest, find findTemplate) (*store.Session, error) {
	if err := CheckEnv(req.GetEnv()); err != nil {
		return nil, err
	}
	var planned *store.Session
	key := idempotency.KeyOf(org, req)
	receipt, err := m.Runner.Perform(ctx, key.Optimistic(), func(p *lifecycle.Plan) error {
		err := checkName(req.GetName(), ids.Session, func() error {
			_, err := m.Store.Session(ctx, org, req.GetName())
			return err
		})
		if err != nil {
			return err
		}
		session := NewRecord(&coppicev1.Session{
			Name: req.GetName(), Organisation: org, Template: cmp.Or(req.GetTemplate(), templatename.Base), Env: req.GetEnv(), Labels: req.GetLabels(),
			Egress: req.GetEgress(), Project: req.GetProject(), User: req.GetUser(), Ingress: req.GetIngress(), Annotations: req.GetAnnotations(),
			SnapshotSchedule: req.GetSnapshotSchedule(), Undo: req.GetUndo(), OnCrash: req.GetOnCrash(), IdlePolicy: requestedIdlePolicy(req.GetIdlePolicy()),
			SuspendTime: req.GetSuspendTime(), DeleteTime: req.GetDeleteTime(),
		})
		err = cmp.Or(ApplyDefaults(session.Session, m.Defaults), CheckDeadline("suspend", req.GetSuspendTime()), CheckDeadline("delete", req.GetDeleteTime()))
		if err != nil {
			return err
		}
		if err := m.Policies.CheckEgress(ctx, session, true, req.GetEgress().GetSecrets()); err != nil {
			return err
		}
		session.Record.Actors = withActor(nil, actor)
		start, err := m.planFirstStart(ctx, p, session, req, find)
		if err != nil {
			return err
		}
		planned, session.Record.Lease = session, newLease(session, start, req.GetEphemeral(), key.ReceiptID)
		return p.Create(session, start)
	})
	if err != nil {
		return nil, err
	}
	id := receipt.GetSessionIds()[0]
	if planned != nil && planned.GetId() == id {
		return planned, nil
	}
	return m.Store.Session(ctx, org, id)
}

// planFirstStart gives a new session its template, size and node.
func (m *Manager) planFirstStart(ctx context.Context, p *lifecycle.Plan, session *store.Session, req *coppicev1.CreateSessionRequest, find findTemplate) (*recordv1.Start, error) {
	template, err := find(p.Txn)
	if err != nil {
		// Nodes supply the built-in template. If it is missing, the more useful error is that there is no node.
		if status.Code(err) == codes.NotFound && templatename.Canonical(req.GetTemplate()) == templatename.Canonical(templatename.Base) {
			_, noNode := m.Fleet.Place(fleet.Requirements{Size: DefaultSize(m.Defaults)})
			err = cmp.Or(noNode, err)
		}
		return nil, err
	}
	session.Record.Template, session.TemplateDigest = template.GetConfig(), template.GetDigest()
	if session.Size, err = FillSize(req.GetSize(), cmp.Or(template.GetSize(), DefaultSize(m.Defaults))); err != nil {
		return nil, err
	}
	if template.BuiltIn() {
		return p.Place(session, session.GetSize(), nil, false)
	}
	if config := session.Record.GetTemplate(); req.GetBare() {
		config.StartArgs, config.ReadyArgs, config.BuildEnv = nil, nil, nil
	}
	start, err := placeFromTemplate(p, session, template, req.GetBare())
	if err != nil {
		return nil, err
	}
	return start, m.Store.AddTemplateNode(ctx, template, start.GetNode())
}

// placeFromTemplate starts a session from a template's memory if the sizes match and a node's
// installed runtime can restore it. Otherwise the session boots from the template's disk.
func placeFromTemplate(p *lifecycle.Plan, session *store.Session, template *store.Template, boot bool) (*recordv1.Start, error) {
	size, built := session.GetSize(), template.GetSize()
	size.DiskBytes = max(size.GetDiskBytes(), built.GetDiskBytes())
	from := func(snapshot *recordv1.TemplateSnapshot, diskOnly bool) (*recordv1.Start, error) {
		session.Record.Origin = template.SnapshotRef(snapshot.GetId())
		return p.Place(session, size, template.Snapshot(snapshot), diskOnly)
	}
	if !boot && template.GetMemory() != nil && size.GetCpus() == built.GetCpus() && size.GetMemoryBytes() == built.GetMemoryBytes() {
		if start, err := from(template.GetMemory(), false); status.Code(err) != codes.FailedPrecondition {
			return start, err
		}
	}
	return from(template.GetDisk(), true)
}

// NewRecord gives a session an id and a record, which is not stored yet.
func NewRecord(session *coppicev1.Session) *store.Session {
	session.Id, session.Epoch, session.CreateTime = ids.Session.New(), 1, timestamppb.Now()
	return store.NewSession(&recordv1.Session{Session: session})
}
