package payload

import (
	"slices"
	"sync"

	"google.golang.org/grpc/mem"
)

// sizes are the capacities of pooled buffers. The larger ones hold a chunk whose size is a power of
// two, together with the rest of its message.
var sizes = [...]int{256, 4 << 10, 16 << 10, 32 << 10, 65 << 10, 129 << 10, 257 << 10, 513 << 10, 1025 << 10}

// Pool lends buffers without zeroing them, so a borrower must not read what it has not written.
// gRPC's own pool zeroes every buffer, and gives a message of over 32 KiB a whole MiB.
var Pool mem.BufferPool = &pool{larger: mem.NewTieredBufferPool()}

type pool struct {
	sized  [len(sizes)]sync.Pool
	larger mem.BufferPool
}

func (p *pool) Get(length int) *[]byte {
	i, _ := slices.BinarySearch(sizes[:], length)
	if i == len(sizes) {
		return p.larger.Get(length)
	}
	buffer, ok := p.sized[i].Get().(*[]byte)
	if !ok {
		buffer = new(make([]byte, sizes[i]))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

func (p *pool) Put(buffer *[]byte) {
	if i, ok := slices.BinarySearch(sizes[:], cap(*buffer)); ok {
		p.sized[i].Put(buffer)
	} else if i == len(sizes) {
		p.larger.Put(buffer)
	}
}

// Free lets data's memory be used again. The caller must hold the only reference to it. Data that
// is never freed is collected as usual.
func Free(data []byte) {
	if cap(data) >= large {
		Pool.Put(new(data))
	}
}
