// Package lifecycle takes sessions through their states.
//
// An operation is first written to the session's record, with every id that it
// will use. Its steps then run on the node, and a second write records the
// result. Only then is a sandbox that it replaced destroyed. So whichever
// scheduler finds an operation without a living owner can finish or undo it.
package lifecycle

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/telemetry"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Manager runs operations on sessions. Any number may share a store.
type Manager struct {
	store     *store.Store
	fleet     *fleet.Fleet
	peers     Peers
	defaults  config.Scheduler
	id        string
	startTime time.Time
	// life is the scheduler's. Operations run on it, not on their callers'.
	life context.Context
	// runs holds the ids of the runs that this scheduler is carrying out.
	runs sync.Map
	// chores holds the names of the background work that it is doing.
	chores sync.Map
	// handovers holds, by node, the id of the last handover that it has completed.
	handovers sync.Map
	// revoked holds the organisations whose own key was revoked when last read.
	revoked sync.Map
	// lags holds a lag for each node.
	lags      sync.Map
	reads     singleflight.Group
	shutdowns shutdowns
	// organisations holds their names, as last listed for a report.
	organisations atomic.Value
}

// Peers is the other services on the scheduler's host.
type Peers struct {
	Grants  credentialsv1.GrantServiceClient
	Keys    credentialsv1.KeyServiceClient
	Storage snapshotterv1.SnapshotterServiceClient
	Ledger  snapshotterv1.LedgerServiceClient
}

// New returns a manager that works until life ends.
func New(life context.Context, db *store.Store, nodes *fleet.Fleet, peers Peers, defaults config.Scheduler) *Manager {
	return &Manager{store: db, fleet: nodes, peers: peers, defaults: defaults, id: ids.Scheduler.New(), startTime: time.Now(), life: life}
}

// request is one call of the API, as far as repeating it goes.
type request struct {
	org string
	// receiptID is empty if the caller gave no request id.
	receiptID   string
	fingerprint []byte
}

// Request is a message that is safe to repeat.
type Request interface {
	proto.Message
	GetRequestId() string
}

func newRequest(org string, message Request) request {
	if message.GetRequestId() == "" {
		return request{org: org}
	}
	// gRPC has just decoded the message, so it encodes.
	data, _ := proto.MarshalOptions{Deterministic: true}.Marshal(message)
	fingerprint := sha256.Sum256(append([]byte(proto.MessageName(message)), data...))
	return request{org: org, receiptID: fmt.Sprintf("%x", sha256.Sum256([]byte(message.GetRequestId()))), fingerprint: fingerprint[:]}
}

// part is the request of one stage of r.
func (r request) part(name string) request {
	if r.receiptID != "" {
		r.receiptID += ":" + name
	}
	return r
}

// plan is what a request comes to: changes to write, and operations to run.
type plan struct {
	txn     *store.Txn
	receipt *recordv1.Receipt
	// begun holds the sessions that were given an operation.
	begun []*store.Session
	// then runs once the changes are written.
	then func(context.Context)
}

func (m *Manager) newPlan(org string) *plan {
	return &plan{txn: m.store.Begin(org), receipt: &recordv1.Receipt{}, then: func(context.Context) {}}
}

// perform does what decide plans, once for each request however often it is
// repeated, and returns its receipt. decide is asked again if what it read changes.
func (m *Manager) perform(ctx context.Context, req request, decide func(*plan) error) (*recordv1.Receipt, error) {
	for {
		if receipt, err := m.replay(ctx, req); receipt != nil || err != nil {
			return receipt, err
		}
		p := m.newPlan(req.org)
		p.receipt.Fingerprint = req.fingerprint
		if err := decide(p); err != nil {
			// The refusal may come of this very request, made by another caller just now.
			if receipt, _ := m.replay(ctx, req); receipt != nil {
				return receipt, nil
			}
			return nil, err
		}
		if req.receiptID != "" {
			p.txn.PutReceipt(req.receiptID, p.receipt)
		}
		for _, session := range p.begun {
			session.Record.Operation.ReceiptId = req.receiptID
		}

		done := make(chan error, 1)
		go func() { done <- m.carryOut(telemetry.WithSpanOf(m.life, ctx), p) }()
		select {
		case err := <-done:
			if !errors.Is(err, store.ErrConflict) {
				return p.receipt, err
			}
		case <-ctx.Done():
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

// Once is perform for a request that concerns no session.
func (m *Manager) Once(ctx context.Context, org string, req Request, decide func(*store.Txn, *recordv1.Receipt) error) (*recordv1.Receipt, error) {
	return m.perform(ctx, newRequest(org, req), func(p *plan) error { return decide(p.txn, p.receipt) })
}

// replay returns the receipt of a request that was made before, once its
// operations are over. If they failed, there is none.
func (m *Manager) replay(ctx context.Context, req request) (*recordv1.Receipt, error) {
	if req.receiptID == "" {
		return nil, nil
	}
	receipt, err := m.store.Receipt(ctx, req.org, req.receiptID)
	if receipt == nil {
		return nil, err
	}
	if !bytes.Equal(receipt.GetFingerprint(), req.fingerprint) {
		return nil, status.Error(codes.InvalidArgument, "the request id was used for a different request: give each request an id of its own")
	}
	for _, id := range receipt.GetSessionIds() {
		_, err := m.await(ctx, req.org, id, func(s *store.Session) bool { return s.Record.GetOperation().GetReceiptId() != req.receiptID })
		if err != nil && status.Code(err) != codes.NotFound {
			return nil, err
		}
	}
	now, err := m.store.Receipt(ctx, req.org, req.receiptID)
	if now != nil && !proto.Equal(now, receipt) {
		// That attempt failed, and another caller has begun the next.
		return m.replay(ctx, req)
	}
	return now, err
}

// await reads a session once it is as ready wants it.
func (m *Manager) await(ctx context.Context, org, idOrName string, ready func(*store.Session) bool) (*store.Session, error) {
	session, err := m.store.Session(ctx, org, idOrName)
	if err != nil || ready(session) {
		return session, err
	}
	id := session.GetId()
	err = m.store.Until(ctx, org, id, func() (bool, error) {
		session, err = m.store.Session(ctx, org, id)
		return err == nil && ready(session), err
	})
	return session, err
}

func idle(session *store.Session) bool { return session.Record.GetOperation() == nil }

// change is perform for a request on one session, which waits its turn.
func (m *Manager) change(ctx context.Context, req request, idOrName string, decide func(*plan, *store.Session) error) (*store.Session, *recordv1.Receipt, error) {
	var changed *store.Session
	receipt, err := m.perform(ctx, req, func(p *plan) (err error) {
		if changed, err = m.await(ctx, req.org, idOrName, idle); err != nil {
			return err
		}
		p.receipt.SessionIds = []string{changed.GetId()}
		return decide(p, changed)
	})
	if err != nil {
		return nil, nil, err
	}
	session, err := m.store.Session(ctx, req.org, receipt.GetSessionIds()[0])
	if status.Code(err) == codes.NotFound && changed != nil {
		// The delete came after the change, which others may have seen.
		return changed, receipt, nil
	}
	return session, receipt, err
}

// edit is change for what runs no operation and needs no receipt. The session is written
// with whatever else change adds.
func (m *Manager) edit(ctx context.Context, org, id string, change func(*store.Txn, *store.Session) error) (*store.Session, error) {
	for {
		session, err := m.await(ctx, org, id, idle)
		if err != nil {
			return nil, err
		}
		txn := m.store.Begin(org)
		if err := change(txn, session); err != nil {
			return nil, err
		}
		txn.PutSession(session)
		if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
			return session, err
		}
	}
}

// begin gives a session an operation, as part of the plan.
func (p *plan) begin(session *store.Session, op *recordv1.Operation) {
	op.From = session.GetState()
	if during := machine[op.GetKind()].during; during != unchanged {
		session.State = during
	}
	session.Record.Operation = op
	// By the clock, so that no node takes it for a stale one after Redis has lost some writes.
	session.Record.Step = max(session.Record.GetStep()+1, uint64(time.Now().UnixMicro()))
	p.begun = append(p.begun, session)
}

// carryOut writes a plan, and runs its operations to their end. life is the manager's.
func (m *Manager) carryOut(life context.Context, p *plan) error {
	for _, session := range p.begun {
		op := session.Record.GetOperation()
		op.Owner, op.RunId = m.id, ids.Call.New()
		m.runs.Store(op.GetRunId(), true)
		defer m.runs.Delete(op.GetRunId())
		p.txn.PutSession(session)
	}
	if err := p.txn.Commit(life); err != nil {
		return m.unlessStopping(err)
	}
	p.then(life)

	results := make(chan error, len(p.begun))
	for _, session := range p.begun {
		go func() { results <- newRun(m, session).observe(life) }()
	}
	var cause error
	for range p.begun {
		// A fork's child that fails takes the others with it; its error says why.
		if err := <-results; err != nil && (cause == nil || status.Code(cause) == codes.Aborted) {
			cause = err
		}
	}
	return m.unlessStopping(cause)
}

func (m *Manager) unlessStopping(err error) error {
	if err != nil && m.life.Err() != nil {
		return status.Error(codes.Unavailable, "the scheduler is stopping: repeat the request")
	}
	return err
}
