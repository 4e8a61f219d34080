package pool

import (
	"context"
	"log/slog"
	"runtime"
	"time"

	"github.com/coppice/coppice/internal/telemetry"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// A fork or a rollback has work to do before it may ask for its sandbox. An early launch runs beside
// that work. It is only a guess: the start does without it if it fails, and need not come at all.

// earlyExpiry is how long an early launch waits for its start.
const earlyExpiry = 2 * time.Second

type earlyLaunch struct {
	job
	// offered is set once a start may claim the launch.
	offered  bool
	handover chan launched
}

type launched struct {
	sandbox *sandbox.Sandbox
	spec    sandbox.Spec
}

// Expect launches the sandbox that a start is about to ask for, if its snapshot is on the node.
func (p *Pool) Expect(caller context.Context, next *nodev1.WarmPool) {
	from := sourceOf(next)
	if from.snapshot() == nil || !p.host.Volume.Snapshot(from.sessionID, from.snapshotID).Exists() {
		return
	}
	early := p.launchEarly(caller, from, func(ctx context.Context) (*sandbox.Sandbox, sandbox.Spec, error) { return p.launch(ctx, from) })
	if early != nil {
		p.offer(early)
	}
}

// CaptureForFork takes a full snapshot, and meanwhile launches a sandbox from it.
func (p *Pool) CaptureForFork(caller context.Context, parent *sandbox.Sandbox, snapshotID string) (*nodev1.SnapshotInfo, error) {
	draft, err := p.host.Volume.NewDraft()
	if err != nil {
		return nil, err
	}
	ref, spec := parent.Ref(), parent.DraftSpec(draft)
	target := p.host.Volume.Snapshot(ref.GetSessionId(), snapshotID)
	from := newSource(spec.TemplateDigest, spec.Size, &nodev1.SnapshotRef{Organisation: ref.GetOrganisation(), SessionId: ref.GetSessionId(), SnapshotId: snapshotID}, false)
	early := p.launchEarly(caller, from, func(ctx context.Context) (*sandbox.Sandbox, sandbox.Spec, error) {
		child, err := p.launchInEmpty(ctx, spec)
		if spec.From = target; err == nil {
			child.SetOrigin(target, draft.DiskID)
		}
		return child, spec, err
	})
	if early == nil {
		draft.Close()
		return parent.Capture(caller, target, true)
	}

	info, err := parent.CaptureWithDraft(caller, target, draft)
	if err == nil && draft.Complete() {
		p.offer(early)
	} else {
		early.cancel()
	}
	go func() {
		<-early.done
		draft.Close()
	}()
	return info, err
}

// launchEarly returns nil if the launch is not needed, or if the host cannot spare what it takes.
// No capacity has been reserved for it.
func (p *Pool) launchEarly(caller context.Context, from source, launch func(context.Context) (*sandbox.Sandbox, sandbox.Spec, error)) *earlyLaunch {
	memory := p.readMemory()
	if p.host.Volume.CheckFreeSpace() != nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	needed := from.memoryBytes
	for other := range p.early {
		needed += other.memoryBytes
	}
	if len(p.warm[from]) > 0 || p.early[from] != nil || len(p.early) >= runtime.NumCPU() || memory.budget(needed, 0) < needed {
		return nil
	}
	early := &earlyLaunch{job: job{from: from}, handover: make(chan launched)}
	p.early[from] = early
	p.startJobLocked(telemetry.WithSpanOf(context.Background(), caller), &early.job, func(ctx context.Context) {
		defer p.withdraw(early)
		sb, spec, err := launch(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Warn("could not launch a sandbox ahead of its start", "snapshot", from.snapshotID, "error", err)
		}
		if err == nil && !early.handOver(ctx, launched{sb, spec}) {
			sb.Discard()
		}
	})
	return early
}

// handOver waits until a start takes the sandbox, and reports whether one did.
func (e *earlyLaunch) handOver(ctx context.Context, result launched) bool {
	select {
	case e.handover <- result:
		return true
	default:
	}
	// The snapshot's processes must not run on until a session pays for them.
	if result.sandbox.Park(ctx, true) != nil {
		return false
	}
	select {
	case e.handover <- result:
		return true
	case <-ctx.Done():
		return false
	}
}

func (p *Pool) offer(early *earlyLaunch) {
	p.update(func() { early.offered = true })
	time.AfterFunc(earlyExpiry, func() {
		if p.withdraw(early) {
			early.cancel()
		}
	})
}

// withdraw removes an early launch, and reports whether it was still there to be claimed.
func (p *Pool) withdraw(early *earlyLaunch) (found bool) {
	p.update(func() {
		if found = p.early[early.from] == early; found {
			delete(p.early, early.from)
		}
	})
	return found
}

// claimOrLaunch waits for the early launch of a source if there is one, and otherwise launches.
func (p *Pool) claimOrLaunch(ctx context.Context, from source) (*sandbox.Sandbox, sandbox.Spec, error) {
	var early *earlyLaunch
	p.update(func() {
		if found := p.early[from]; found != nil && found.offered {
			early = found
		}
	})
	if early != nil && p.withdraw(early) {
		defer context.AfterFunc(ctx, early.cancel)()
		select {
		case result := <-early.handover:
			if alive(result.sandbox) {
				return result.sandbox, result.spec, nil
			}
			result.sandbox.Discard()
		case <-early.done:
		}
	}
	return p.launch(ctx, from)
}
