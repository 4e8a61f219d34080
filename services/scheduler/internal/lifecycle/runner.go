// Package lifecycle runs the operations that change a session's sandbox, such as create, suspend
// and rollback. Each has a file of its own, op_NAME.go, with its plan, steps, commit and abort.
//
// An operation is first written to the session's record, with every id that it will use. Its steps
// then run on the node, and a second write commits the result. Only after that is a replaced
// sandbox destroyed. So any scheduler can finish or abort an operation whose own scheduler has died.
package lifecycle

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/telemetry"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// leaseLength is how long a dead scheduler's operations wait before another takes them over.
const leaseLength = 3 * time.Second

// Runner runs operations. Any number of them may share a store.
type Runner struct {
	// ID is unique to this process.
	ID            string
	Store         *store.Store
	Fleet         *fleet.Fleet
	Jobs          *background.Jobs
	Snapshots     *snapshots.Manager
	Policies      *policies.Manager
	BucketRecords snapshotterv1.BucketRecordServiceClient
	// CheckKeyRevoked returns an error if the organisation has revoked its encryption key.
	CheckKeyRevoked func(org string) error

	// runIDs holds the operations that this scheduler is running.
	runIDs sync.Map
}

// Plan is one transaction, and the operations that begin with it. Its methods add an operation each.
type Plan struct {
	Txn *store.Txn
	// Receipt holds the results for the caller. It is stored if the request has an id.
	Receipt *recordv1.Receipt

	runner    *Runner
	receiptID string
	// begun holds the sessions that have been given an operation.
	begun []*store.Session
	// deleted holds the sandboxes to destroy once the transaction is committed.
	deleted []sandbox
}

// NewPlan returns an empty plan for work that no caller has asked for.
func (r *Runner) NewPlan(org string) *Plan {
	return &Plan{Txn: r.Store.Begin(org), Receipt: &recordv1.Receipt{}, runner: r}
}

func (p *Plan) begin(session *store.Session, trigger state.Trigger, op *recordv1.Operation) error {
	if err := state.Begin(session, trigger, op); err != nil {
		return err
	}
	op.ReceiptId, p.begun = p.receiptID, append(p.begun, session)
	return nil
}

// Perform carries out what decide plans, once however often the request is repeated, and returns
// the receipt. If a record that decide has read changes meanwhile, decide is called again.
func (r *Runner) Perform(ctx context.Context, key idempotency.Key, decide func(*Plan) error) (*recordv1.Receipt, error) {
	var plan *Plan
	return idempotency.Do(ctx, r.Store, key, func(txn *store.Txn, receipt *recordv1.Receipt) error {
		plan = &Plan{Txn: txn, Receipt: receipt, runner: r, receiptID: key.ReceiptID}
		return decide(plan)
	}, func(*store.Txn) error {
		// The operations go on if the caller leaves.
		done := make(chan error, 1)
		go func() { done <- plan.Execute(telemetry.WithSpanOf(r.Jobs.Context(), ctx)) }()
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	})
}

// Change is Perform for a request on one session. It first waits for the session's current
// operation, and returns the session as it is afterwards.
func (r *Runner) Change(ctx context.Context, key idempotency.Key, idOrName string, decide func(*Plan, *store.Session) error) (*store.Session, *recordv1.Receipt, error) {
	var changed *store.Session
	receipt, err := r.Perform(ctx, key, func(p *Plan) (err error) {
		if changed, err = r.Store.AwaitSession(ctx, key.Org, idOrName, (*store.Session).Idle); err != nil {
			return err
		}
		p.Receipt.SessionIds = []string{changed.GetId()}
		return decide(p, changed)
	})
	if err != nil {
		return nil, nil, err
	}
	session, err := r.Store.Session(ctx, key.Org, receipt.GetSessionIds()[0])
	if status.Code(err) == codes.NotFound && changed != nil {
		// The session was deleted after the change, which therefore still succeeded.
		return changed, receipt, nil
	}
	return session, receipt, err
}

// Start executes the plan in the background. An operation logs its own failure, and after a
// conflict the next background pass plans again.
func (p *Plan) Start() {
	go func() { _ = p.Execute(p.runner.Jobs.Context()) }()
}

// Execute commits the plan's transaction, and runs its operations to their end.
func (p *Plan) Execute(ctx context.Context) error {
	r := p.runner
	for _, session := range p.begun {
		op := session.Record.GetOperation()
		op.Owner, op.RunId = r.ID, ids.Call.New()
		r.runIDs.Store(op.GetRunId(), true)
		defer r.runIDs.Delete(op.GetRunId())
		p.Txn.PutSession(session)
	}
	err := p.Txn.Commit(ctx)
	if err == nil {
		for _, unwanted := range p.deleted {
			r.destroyOrLog(ctx, unwanted)
		}
		err = p.runAll(ctx)
	}
	if err != nil && r.Jobs.Context().Err() != nil {
		return status.Error(codes.Unavailable, "the scheduler is stopping: repeat the request")
	}
	return err
}

func (p *Plan) runAll(ctx context.Context) (cause error) {
	results := make(chan error, len(p.begun))
	for _, session := range p.begun {
		go func() { results <- newRun(p.runner, session).measure(ctx) }()
	}
	for range p.begun {
		// When one child of a fork fails, the others are aborted. The first one's error is the cause.
		if err := <-results; err != nil && (cause == nil || status.Code(cause) == codes.Aborted) {
			cause = err
		}
	}
	return cause
}

// RenewLease tells the other schedulers that this one is still running its operations.
func (r *Runner) RenewLease(ctx context.Context) error {
	return r.Store.RenewSchedulerLease(ctx, r.ID, leaseLength)
}

// TakeOver continues the operations of an organisation that no scheduler is running.
func (r *Runner) TakeOver(ctx context.Context, org string) error {
	pending, err := r.Store.Pending(ctx, org)
	if err != nil {
		return err
	}
	found, err := r.Store.Sessions(ctx, org, pending)
	for _, session := range found {
		op := session.Record.GetOperation()
		if op == nil {
			continue
		}
		_, running := r.runIDs.Load(op.GetRunId())
		if op.GetOwner() != r.ID {
			if running, err = r.Store.HasSchedulerLease(ctx, op.GetOwner()); err != nil {
				return err
			}
		}
		if !running {
			plan := r.NewPlan(org)
			plan.begun = append(plan.begun, session)
			slog.Info("taking over an operation", "session", session.GetId(), "operation", state.Trigger(op.GetKind()).String())
			plan.Start()
		}
	}
	return err
}
