// Package stream is the one mechanism under commands and transfers: output that
// is read by offset and input that is written by offset, so that either carries
// on after a call was cut off.
package stream

import (
	"container/list"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/coppice/coppice/guest/internal/awake"
)

// Limits bounds the memory of streams.
type Limits struct {
	// Buffer is the most that one lane of an output holds. A sixth of it is for
	// what is ahead of a reader, and the rest for what may be lost in flight.
	Buffer int
	// Reserve is what a lane gets even when Total is used up.
	Reserve int
	// Total is the most that all outputs hold together, reserves aside.
	Total int
	// Input is the most input that waits to be taken, over all streams.
	Input int
	// Grace is how long a writer is held for a reader that was cut off.
	Grace time.Duration
}

// DefaultLimits keeps 5 MiB behind a reader, which covers the flow-control
// windows of the three hops to a client.
var DefaultLimits = Limits{Buffer: 6 << 20, Reserve: 16 << 10, Total: 48 << 20, Input: 32 << 20, Grace: 30 * time.Second}

// tailTime is how long the last bytes of an output may take to reach the node.
const tailTime = 2 * time.Second

// rememberedAppends is how many appends can be repeated.
const rememberedAppends = 4096

// Pool makes streams that share one memory budget.
type Pool struct {
	limits       Limits
	connected    func() bool
	pendingInput atomic.Int64

	// mu guards every output too, since one's growth takes memory from others.
	mu      sync.Mutex
	used    int
	outputs list.List // those that hold memory, least recently used first
	appends *simplelru.LRU[appendCall, uint64]
}

// NewPool returns a pool. Time counts against an absent caller only while
// connected is true.
func NewPool(limits Limits, connected func() bool) *Pool {
	appends, _ := simplelru.NewLRU[appendCall, uint64](rememberedAppends, nil) // fails only for a size below 1
	return &Pool{limits: limits, connected: connected, appends: appends}
}

// AfterAbsence calls f once a caller has had d in which it could have come back.
func (p *Pool) AfterAbsence(d time.Duration, f func()) *awake.Timer {
	return awake.AfterFuncWhile(d, p.connected, f)
}

// grow makes room in one of o's lanes for n more bytes, as far as limits allow.
func (p *Pool) grow(o *Output, r *ring, n int) {
	size, needed := len(r.data), int(r.end-r.start)+n
	if needed <= size || size == p.limits.Buffer {
		return
	}
	wanted := min(max(needed, 4*size), p.limits.Buffer)
	p.reclaim(wanted-size, o)
	if p.used+wanted-size > p.limits.Total {
		wanted = min(wanted, p.limits.Reserve)
	}
	if wanted > size {
		p.resize(o, r, wanted)
	}
}

// reclaim frees n bytes from the outputs that nobody reads, except spared. Large
// ones give up all but their tail before any is emptied.
func (p *Pool) reclaim(n int, spared *Output) {
	for _, keep := range []int{p.limits.Reserve, 0} {
		for e := p.outputs.Front(); e != nil && p.used+n > p.limits.Total; {
			o := e.Value.(*Output)
			e = e.Next()
			if o != spared && len(o.readers) == 0 && o.inFlight == 0 {
				p.shrink(o, keep)
			}
		}
	}
}

// keepTail spares an output whose reader has just finished, since a snapshot could still
// cut its last bytes off. That takes a timer, which is only worth it if memory may run short.
func (p *Pool) keepTail(o *Output) {
	if p.used <= p.limits.Total/2 {
		return
	}
	o.inFlight++
	p.AfterAbsence(tailTime, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		o.inFlight--
	})
}

func (p *Pool) shrink(o *Output, size int) {
	for i := range o.lanes {
		if r := &o.lanes[i]; len(r.data) > size {
			p.resize(o, r, size)
		}
	}
	if size == 0 && o.element != nil {
		p.outputs.Remove(o.element)
		o.element = nil
	}
}

func (p *Pool) resize(o *Output, r *ring, size int) {
	p.used += size - len(r.data)
	r.resize(size)
	if o.element == nil {
		o.element = p.outputs.PushBack(o)
	}
}

func (p *Pool) touch(o *Output) {
	if o.element != nil {
		p.outputs.MoveToBack(o.element)
	}
}
