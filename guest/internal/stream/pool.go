// Package stream implements the resumable streams of commands and transfers. Output is read by
// offset and input is written by offset, so either can continue after a call is interrupted.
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
	// Buffer is the maximum size of one pipe of an output. A sixth is for data that the reader has
	// not been sent, and the rest for sent data that may be lost in flight.
	Buffer int
	// Reserve is the buffer that a pipe gets even when Total is used up.
	Reserve int
	// Total is the maximum size of all outputs together, not counting reserves.
	Total int
	// Input is the maximum amount of input waiting to be consumed, over all streams.
	Input int
	// Pipelined is the same for pipelined writes. They have a limit of their own, so that a few
	// fast streams cannot get the writes of others refused.
	Pipelined int
	// Grace is how long a writer waits for a disconnected reader to return.
	Grace time.Duration
}

// DefaultLimits keeps 5 MiB behind a reader, which covers the flow-control
// windows of the three hops to a client.
var DefaultLimits = Limits{Buffer: 6 << 20, Reserve: 16 << 10, Total: 48 << 20, Input: 32 << 20, Pipelined: 8 << 20, Grace: 30 * time.Second}

// tailDeliveryTime is how long the last bytes of an output may take to reach the node.
const tailDeliveryTime = 2 * time.Second

// rememberedAppends is how many appends are remembered, so that retries are not applied twice.
const rememberedAppends = 4096

// Pool creates streams that share one memory budget.
type Pool struct {
	limits    Limits
	connected func() bool

	pendingInput, pipelinedInput atomic.Int64

	// mu also guards every output, since one may grow by taking memory from others.
	mu      sync.Mutex
	used    int
	outputs list.List // those that hold memory, least recently used first
	appends *simplelru.LRU[appendCall, uint64]
}

// NewPool returns a pool. Timeouts for absent callers run only while connected returns true.
func NewPool(limits Limits, connected func() bool) *Pool {
	appends, _ := simplelru.NewLRU[appendCall, uint64](rememberedAppends, nil) // fails only for a size below 1
	return &Pool{limits: limits, connected: connected, appends: appends}
}

// AfterCallerTimeout calls f after d, counting only the time in which a caller could have
// connected.
func (p *Pool) AfterCallerTimeout(d time.Duration, f func()) *awake.Timer {
	return awake.AfterFuncWhile(d, p.connected, f)
}

// grow makes room in one of o's pipes for n more bytes, as far as the limits allow.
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

// reclaim frees n bytes from outputs without readers, other than except. It shrinks large outputs
// to their reserve before it empties any.
func (p *Pool) reclaim(n int, except *Output) {
	for _, keep := range []int{p.limits.Reserve, 0} {
		for e := p.outputs.Front(); e != nil && p.used+n > p.limits.Total; {
			o := e.Value.(*Output)
			e = e.Next()
			if o != except && len(o.readers) == 0 && o.inFlight == 0 {
				p.shrink(o, keep)
			}
		}
	}
}

// keepTail briefly protects an output from reclaim after its reader has finished, since a snapshot
// could still interrupt the delivery of its last bytes. That needs a timer, so it is done only when
// memory may run short.
func (p *Pool) keepTail(o *Output) {
	if p.used <= p.limits.Total/2 {
		return
	}
	o.inFlight++
	p.AfterCallerTimeout(tailDeliveryTime, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		o.inFlight--
	})
}

func (p *Pool) shrink(o *Output, size int) {
	for i := range o.pipes {
		if r := &o.pipes[i]; len(r.data) > size {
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
