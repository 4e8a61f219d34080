package lifecycle

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"strings"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/templates"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	minMemory   = 128 * units.MiB
	maxEnvBytes = 256 * units.KiB
	// maxAncestors is how far down a line of forks a session's own secrets reach.
	maxAncestors = 64
	// maxEnvEntry is Linux's limit on one NAME=value, less its final NUL.
	maxEnvEntry = 128*units.KiB - 1
)

// Create starts a session from a template.
func (m *Manager) Create(ctx context.Context, org string, req *coppicev1.CreateSessionRequest) (*store.Session, error) {
	return m.create(ctx, org, req, func() (*nodev1.Template, *store.Session, error) { return m.findTemplate(ctx, org, req.GetTemplate()) })
}

// CreateFrom is Create from a template that has no name yet.
func (m *Manager) CreateFrom(ctx context.Context, keeper *store.Session, req *coppicev1.CreateSessionRequest) (*store.Session, error) {
	return m.create(ctx, keeper.GetOrganisation(), req, func() (*nodev1.Template, *store.Session, error) { return keeper.Record.GetTemplate(), keeper, nil })
}

func (m *Manager) create(ctx context.Context, org string, req *coppicev1.CreateSessionRequest, find func() (*nodev1.Template, *store.Session, error)) (*store.Session, error) {
	if err := checkEnv(req.GetEnv()); err != nil {
		return nil, err
	}
	var planned *store.Session
	whole := newRequest(org, req)
	receipt, err := m.perform(ctx, whole, func(p *plan) error {
		err := checkName(req.GetName(), ids.Session, func() error {
			_, err := m.store.Session(ctx, org, req.GetName())
			return err
		})
		if err != nil {
			return err
		}
		session := newSession(&coppicev1.Session{
			Name: req.GetName(), Organisation: org, Template: cmp.Or(req.GetTemplate(), templates.Base), Env: req.GetEnv(), Labels: req.GetLabels(),
			Egress: req.GetEgress(), Project: req.GetProject(), User: req.GetUser(), Ingress: req.GetIngress(), Annotations: req.GetAnnotations(),
			SnapshotSchedule: req.GetSnapshotSchedule(), Undo: req.GetUndo(), OnCrash: req.GetOnCrash(), IdlePolicy: requestedIdlePolicy(req.GetIdlePolicy()),
			SuspendTime: req.GetSuspendTime(), DeleteTime: req.GetDeleteTime(),
		})
		err = cmp.Or(settle(session.Session, m.defaults), checkDeadline("suspend", req.GetSuspendTime()), checkDeadline("delete", req.GetDeleteTime()))
		if err != nil {
			return err
		}
		if err := m.checkEgress(ctx, session, true, req.GetEgress().GetSecrets()); err != nil {
			return err
		}
		session.Record.Drivers = withDriver(ctx, nil)
		start, err := m.planFirstStart(ctx, session, req, find)
		if err != nil {
			return err
		}
		session.Record.Lease = newLease(session, start, req.GetEphemeral(), whole.receiptID)
		planned, p.receipt.SessionIds = session, []string{session.GetId()}
		p.begin(session, &recordv1.Operation{Kind: opCreate, Start: start})
		return nil
	})
	if err != nil {
		return nil, err
	}
	id := receipt.GetSessionIds()[0]
	if planned != nil && planned.GetId() == id {
		return planned, nil
	}
	return m.store.Session(ctx, org, id)
}

// planFirstStart gives a new session its template, size and node.
func (m *Manager) planFirstStart(ctx context.Context, session *store.Session, req *coppicev1.CreateSessionRequest, find func() (*nodev1.Template, *store.Session, error)) (_ *recordv1.Start, err error) {
	template, keeper, noTemplate := find()
	session.Record.Template, session.TemplateDigest = template, templates.DigestPrefix+template.GetDigest()
	usual := m.usualSize()
	if keeper != nil {
		usual, session.TemplateDigest = keeper.GetSize(), keeper.GetTemplateDigest()
	}
	if session.Size, err = fillSize(req.GetSize(), usual); err != nil {
		return nil, err
	}
	if keeper != nil {
		if req.GetBare() {
			template.StartArgs, template.ReadyArgs, template.BuildEnv = nil, nil, nil
		}
		return m.planFromKeeper(ctx, session, keeper, req.GetBare())
	}
	// Nodes bring the built-in template, so the want of a node is the likelier cause.
	start, err := m.planStart(session, session.GetSize(), nil, false)
	return start, cmp.Or(err, noTemplate)
}

// Fork starts new sessions from a snapshot of another, which it takes if need be.
func (m *Manager) Fork(ctx context.Context, org string, req *coppicev1.ForkSessionRequest) (*coppicev1.ForkSessionResponse, error) {
	whole := newRequest(org, req)
	// The children outlast their parent and its snapshot, and so must the answer.
	if receipt, err := m.replay(ctx, whole.part("children")); receipt != nil || err != nil {
		return m.forked(ctx, org, receipt, err)
	}
	if err := cmp.Or(m.barred(org), checkDeadline("delete", req.GetDeleteTime())); err != nil {
		return nil, err
	}
	parent, point, err := m.change(ctx, whole, req.GetSession(), func(p *plan, parent *store.Session) error {
		return m.planForkPoint(ctx, p, parent, req)
	})
	if err != nil {
		return nil, err
	}
	from, err := m.store.Snapshot(ctx, parent, point.GetSnapshotId())
	if err != nil {
		return nil, err
	}
	receipt, err := m.perform(ctx, whole.part("children"), func(p *plan) error {
		return m.planChildren(ctx, p, parent, from, req)
	})
	// After a time-out or Unavailable, the children may yet come to be.
	if err != nil && ctx.Err() == nil && status.Code(err) != codes.Unavailable {
		m.withdrawFork(ctx, whole, parent, from, req.GetPoint() == nil)
	}
	return m.forked(ctx, org, receipt, err)
}

// forked is the answer to a fork that ended with a receipt or an error.
func (m *Manager) forked(ctx context.Context, org string, receipt *recordv1.Receipt, err error) (*coppicev1.ForkSessionResponse, error) {
	if err != nil {
		return nil, err
	}
	children, err := m.store.Sessions(ctx, org, receipt.GetSessionIds())
	response := &coppicev1.ForkSessionResponse{Snapshot: receipt.GetStartedFrom()}
	for _, id := range receipt.GetSessionIds() {
		if children[id] != nil {
			response.Sessions = append(response.Sessions, children[id].Session)
		}
	}
	return response, err
}

func (m *Manager) planForkPoint(ctx context.Context, p *plan, parent *store.Session, req *coppicev1.ForkSessionRequest) (err error) {
	var point *recordv1.Snapshot
	switch {
	case req.GetPoint() != nil:
		point, err = m.store.Snapshot(ctx, parent, req.GetSnapshot())
	case hasSandbox(parent.GetState()):
		take := p.planTake(parent, !req.GetDiskOnly(), coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK)
		p.begin(parent, &recordv1.Operation{Kind: opSnapshot, Take: take})
		return nil
	default:
		point, err = m.latest(ctx, parent)
	}
	if err == nil {
		p.use(parent, point)
	}
	return err
}

func (m *Manager) planChildren(ctx context.Context, p *plan, parent *store.Session, from *recordv1.Snapshot, req *coppicev1.ForkSessionRequest) error {
	p.receipt.StartedFrom = from.GetSnapshot()
	for range max(req.GetCount(), 1) {
		child := newSession(&coppicev1.Session{
			Organisation:     parent.GetOrganisation(),
			Template:         parent.GetTemplate(),
			TemplateDigest:   parent.GetTemplateDigest(),
			Size:             from.GetInfo().GetSize(),
			Env:              parent.GetEnv(),
			Labels:           parent.GetLabels(),
			Egress:           parent.GetEgress(),
			Ingress:          parent.GetIngress(),
			Annotations:      parent.GetAnnotations(),
			Project:          parent.GetProject(),
			User:             parent.GetUser(),
			SnapshotSchedule: parent.GetSnapshotSchedule(),
			Undo:             parent.GetUndo(),
			OnCrash:          parent.GetOnCrash(),
			IdlePolicy:       parent.GetIdlePolicy(),
			ParentSessionId:  parent.GetId(),
			ParentSnapshotId: from.GetSnapshot().GetId(),
		})
		child.DeleteTime, child.Record.Drivers = req.GetDeleteTime(), withDriver(ctx, parent.Record.GetDrivers())
		child.Epoch, child.Record.Template = parent.GetEpoch()+1, parent.Record.GetTemplate()
		ancestors := append([]string{parent.GetId()}, parent.Record.GetAncestors()...)
		child.Record.LineageId, child.Record.Ancestors = Subject(parent).GetLineageId(), ancestors[:min(len(ancestors), maxAncestors)]
		start, err := m.planStart(child, child.GetSize(), from, req.GetDiskOnly())
		if err != nil {
			return err
		}
		p.receipt.SessionIds = append(p.receipt.SessionIds, child.GetId())
		p.begin(child, &recordv1.Operation{Kind: opCreate, Start: start})
	}
	for _, child := range p.begun {
		child.Record.Operation.Siblings = p.receipt.GetSessionIds()
	}
	return nil
}

// withdrawFork leaves the parent of a failed fork as it was.
func (m *Manager) withdrawFork(ctx context.Context, fork request, parent *store.Session, from *recordv1.Snapshot, fromNow bool) {
	_, _, err := m.change(ctx, request{org: fork.org}, parent.GetId(), func(p *plan, parent *store.Session) error {
		withdrawReceipt(p.txn, &recordv1.Operation{ReceiptId: fork.receiptID})
		if fromNow && from.GetSnapshot().GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_FORK && hasSandbox(parent.GetState()) {
			return m.planDeleteSnapshot(ctx, p, parent, from.GetSnapshot().GetId())
		}
		return nil
	})
	if err != nil {
		slog.Warn("could not remove a failed fork's snapshot", "session", parent.GetId(), "error", err)
	}
}

func newSession(session *coppicev1.Session) *store.Session {
	session.Id, session.Epoch, session.CreateTime = ids.Session.New(), 1, timestamppb.Now()
	return store.NewSession(&recordv1.Session{Session: session})
}

// checkName refuses a name that is shaped like an id, or that find finds.
func checkName(name string, kind ids.Kind, find func() error) error {
	if name == "" {
		return nil
	}
	if kind.Is(name) {
		return status.Errorf(codes.InvalidArgument, "the name %q is shaped like an id: choose another", name)
	}
	switch err := find(); status.Code(err) {
	case codes.OK:
		return status.Errorf(codes.AlreadyExists, "the name %q is taken: choose another, or delete what has it", name)
	case codes.NotFound:
		return nil
	default:
		return err
	}
}

func checkEnv(env map[string]string) error {
	total := 0
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return status.Errorf(codes.InvalidArgument, "the environment variable %.80q is not valid: a name has no '=', and neither name nor value a NUL", name)
		}
		size := len(name) + 1 + len(value)
		if total += size; size > maxEnvEntry || total > maxEnvBytes {
			return status.Error(codes.InvalidArgument, "the environment is over 256 KiB, or one variable over 128 KiB: put large values in files")
		}
	}
	return nil
}

func wholeMiB(bytes uint64) uint64 {
	return (min(bytes, math.MaxInt64) + units.MiB - 1) / units.MiB * units.MiB
}

func public(session *store.Session, err error) (*coppicev1.Session, error) {
	if err != nil {
		return nil, err
	}
	return session.Session, nil
}
