package stream

// ring is a ring buffer that holds the bytes from offset start to offset end of a stream.
type ring struct {
	data       []byte
	start, end uint64
	// starved is set while the writer waits because the pool has no memory to grow the ring.
	starved bool
}

// write appends p, overwriting the oldest bytes. p must fit in data.
func (r *ring) write(p []byte) {
	if len(p) == 0 {
		return
	}
	size := uint64(len(r.data))
	n := copy(r.data[r.end%size:], p)
	copy(r.data, p[n:])
	r.end += uint64(len(p))
	if r.end-r.start > size {
		r.start = r.end - size
	}
}

// from returns the bytes from offset to the end, in two parts. offset must be in the ring.
func (r *ring) from(offset uint64) (first, second []byte) {
	if offset == r.end {
		return nil, nil
	}
	size := uint64(len(r.data))
	at, length := offset%size, r.end-offset
	first = r.data[at:min(at+length, size)]
	return first, r.data[:length-uint64(len(first))]
}

// resize keeps the newest bytes that fit in size.
func (r *ring) resize(size int) {
	start := r.end - min(r.end-r.start, uint64(size))
	first, second := r.from(start)
	*r = ring{data: make([]byte, size), start: start, end: start}
	r.write(first)
	r.write(second)
}
