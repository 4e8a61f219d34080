package pool

import (
	"context"
	"log/slog"
	"runtime"
	"slices"
	"time"

	"google.golang.org/grpc/status"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/diskpressure"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

// checkInterval is how often the pool looks at the host's memory and disk, and retries a refill.
const checkInterval = time.Second

// job is a refill or a discard in progress.
type job struct {
	from   source
	refill bool
	cancel context.CancelFunc
	done   chan struct{}
}

// Run keeps the pool matched to demand until ctx ends, and then empties it.
func (p *Pool) Run(ctx context.Context) {
	defer p.drop(func(source) bool { return true })
	p.dropOldBases()
	periods := time.NewTicker(demandPeriod)
	defer periods.Stop()
	for ctx.Err() == nil {
		p.adjust(ctx)
		select {
		case <-p.wake:
		case <-time.After(checkInterval):
		case now := <-periods.C:
			p.update(func() { p.demand.endPeriod(now) })
		case <-ctx.Done():
		}
	}
}

func (p *Pool) requestRefill() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// adjust discards the sandboxes that are not wanted, and starts refills for those that are missing.
func (p *Pool) adjust(ctx context.Context) {
	memory := p.readMemory()
	// A warm sandbox keeps its snapshot's blocks from being freed.
	if space, err := p.host.Volume.Space(); err != nil || diskpressure.Level(space) != nodev1.Pressure_PRESSURE_UNSPECIFIED {
		memory = hostMemory{}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// have includes the refills in progress.
	have, busy := map[source]int{}, p.callers
	for j := range p.jobs {
		if j.refill {
			have[j.from]++
			busy++
		}
	}
	wanted := p.demand.wanted(p.budgetLocked(memory, have))
	for from := range p.warm {
		p.trimLocked(from, wanted[from])
		have[from] += len(p.warm[from])
	}
	if from := p.demand.defaultSource; len(p.warm[from]) >= p.demand.guaranteed(from) {
		p.stats.Problem = ""
	}
	// Refills take only the CPUs that callers leave free. A launch can use more than one.
	for ; busy < max(1, runtime.NumCPU()-1); busy++ {
		from, short := p.mostNeededLocked(wanted, have)
		if !short {
			return
		}
		have[from]++
		p.startJobLocked(ctx, &job{from: from, refill: true}, func(ctx context.Context) { p.refill(ctx, from) })
	}
}

// budgetLocked is the memory for sandboxes beyond the guaranteed ones.
func (p *Pool) budgetLocked(memory hostMemory, refills map[source]int) uint64 {
	if p.draining || memory.total == 0 {
		return 0
	}
	var held uint64
	for from, u := range p.demand.sources {
		held += u.bytes * uint64(max(0, len(p.warm[from])+refills[from]-p.demand.guaranteed(from)))
	}
	return memory.budget(uint64(p.host.Config.PoolMemory), held)
}

// mostNeededLocked returns, among the sources below their target, one with the fewest sandboxes.
func (p *Pool) mostNeededLocked(wanted, have map[source]int) (from source, short bool) {
	for candidate, count := range wanted {
		if u := p.demand.sources[candidate]; u != nil && time.Now().Before(u.restUntil) {
			continue
		}
		if have[candidate] < count && (!short || have[candidate] < have[from]) {
			from, short = candidate, true
		}
	}
	return from, short
}

// trimLocked discards a source's sandboxes that have ended, and those beyond the first keep.
func (p *Pool) trimLocked(from source, keep int) {
	kept := 0
	p.warm[from] = slices.DeleteFunc(p.warm[from], func(sb *sandbox.Sandbox) bool {
		if kept < keep && alive(sb) {
			kept++
			return false
		}
		p.startJobLocked(context.Background(), &job{from: from}, func(context.Context) { sb.Discard() })
		return true
	})
	if kept == 0 {
		delete(p.warm, from)
	}
}

func (p *Pool) startJobLocked(ctx context.Context, j *job, do func(context.Context)) {
	ctx, j.cancel = context.WithCancel(ctx)
	j.done, p.jobs[j] = make(chan struct{}), true
	go func() {
		defer close(j.done)
		defer j.cancel()
		do(ctx)
		p.update(func() { delete(p.jobs, j) })
		p.requestRefill()
	}()
}

// refill adds one sandbox, unless ctx ends first.
func (p *Pool) refill(ctx context.Context, from source) {
	fresh, bytes, err := p.prepare(ctx, from)
	defer p.host.RequestReport()
	p.update(func() {
		if ctx.Err() != nil {
			return
		}
		if from == p.demand.defaultSource {
			p.stats.Problem = status.Convert(err).Message()
		}
		if err != nil {
			slog.Warn("could not fill the warm pool", "snapshot", from.snapshotID, "error", err)
			p.demand.recordFailure(from, time.Now())
			return
		}
		p.demand.of(from).bytes = bytes
		p.warm[from], fresh = append(p.warm[from], fresh), nil
	})
	if fresh != nil {
		fresh.Discard()
	}
}

func (p *Pool) prepare(ctx context.Context, from source) (_ *sandbox.Sandbox, bytes uint64, _ error) {
	if err := p.host.Volume.CheckFreeSpace(); err != nil {
		return nil, 0, err
	}
	if from.empty {
		fresh, err := p.host.Prepare(ctx, from.size())
		return fresh, runtimeBytes, err
	}
	fresh, spec, err := p.launchWith(ctx, from, p.host.Launch)
	if err != nil {
		return nil, 0, err
	}
	// What an organisation has made must not run until a session pays for it.
	untrusted := from.snapshot() != nil
	if untrusted && spec.WithMemory {
		fresh.WarmUpRestored(ctx)
	} else {
		err = fresh.WarmUp(ctx)
	}
	if err == nil {
		err = fresh.Park(ctx, untrusted)
	}
	if err != nil {
		fresh.Discard()
		return nil, 0, err
	}
	return fresh, p.footprint(spec), nil
}
