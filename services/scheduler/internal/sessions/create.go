package sessions

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/templatespec"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Create starts a session from a template. actor is the id of the caller's key.
func (m *Manager) Create(ctx context.Context, org, actor string, req *coppicev1.CreateSessionRequest) (*store.Session, error) {
	return m.create(ctx, org, actor, req, func() (*nodev1.Template, *store.Session, error) { return m.findTemplate(ctx, org, req.GetTemplate()) })
}

// CreateFrom is Create from a template that has no name yet.
func (m *Manager) CreateFrom(ctx context.Context, keeper *store.Session, actor string, req *coppicev1.CreateSessionRequest) (*store.Session, error) {
	return m.create(ctx, keeper.GetOrganisation(), actor, req, func() (*nodev1.Template, *store.Session, error) { return keeper.Record.GetTemplate(), keeper, nil })
}

func (m *Manager) create(ctx context.Context, org, actor string, req *coppicev1.CreateSessionRequest, find func() (*nodev1.Template, *store.Session, error)) (*store.Session, error) {
	if err := CheckEnv(req.GetEnv()); err != nil {
		return nil, err
	}
	var planned *store.Session
	key := idempotency.KeyOf(org, req)
	receipt, err := m.Runner.Perform(ctx, key, func(p *lifecycle.Plan) error {
		err := checkName(req.GetName(), ids.Session, func() error {
			_, err := m.Store.Session(ctx, org, req.GetName())
			return err
		})
		if err != nil {
			return err
		}
		session := NewRecord(&coppicev1.Session{
			Name: req.GetName(), Organisation: org, Template: cmp.Or(req.GetTemplate(), templatespec.Base), Env: req.GetEnv(), Labels: req.GetLabels(),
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
func (m *Manager) planFirstStart(ctx context.Context, p *lifecycle.Plan, session *store.Session, req *coppicev1.CreateSessionRequest, find func() (*nodev1.Template, *store.Session, error)) (_ *recordv1.Start, err error) {
	template, keeper, noTemplate := find()
	session.Record.Template, session.TemplateDigest = template, templatespec.DigestPrefix+template.GetDigest()
	size := DefaultSize(m.Defaults)
	if keeper != nil {
		size, session.TemplateDigest = keeper.GetSize(), keeper.GetTemplateDigest()
	}
	if session.Size, err = FillSize(req.GetSize(), size); err != nil {
		return nil, err
	}
	if keeper != nil {
		if req.GetBare() {
			template.StartArgs, template.ReadyArgs, template.BuildEnv = nil, nil, nil
		}
		return m.planFromKeeper(ctx, p, session, keeper, req.GetBare())
	}
	// Nodes supply the built-in template. If it is missing, the more useful error is that there is no node.
	start, err := p.Place(session, session.GetSize(), nil, false)
	return start, cmp.Or(err, noTemplate)
}

// NewRecord gives a session an id and a record, which is not stored yet.
func NewRecord(session *coppicev1.Session) *store.Session {
	session.Id, session.Epoch, session.CreateTime = ids.Session.New(), 1, timestamppb.Now()
	return store.NewSession(&recordv1.Session{Session: session})
}
