package pool

import (
	"maps"
	"slices"
	"time"
)

// demandPeriod is how long creates are counted before the pool shrinks to them.
const demandPeriod = time.Minute

// demand decides how many sandboxes of each shape should wait. Each create that finds
// none adds one, but for a shape's first, which may well be its last. They go again
// when a period passes with fewer creates.
type demand struct {
	// usual always has floor. spare is how many more all shapes together may have.
	usual        Shape
	floor, spare int
	recent       map[Shape]usage
}

type usage struct{ creates, extra int }

func newDemand(size, growth int) demand {
	return demand{floor: size, spare: size * (growth - 1), recent: map[Shape]usage{}}
}

func (d *demand) note(shape Shape, missed bool) {
	u := d.recent[shape]
	if u.creates++; missed && u.creates > 1 && d.spare > 0 {
		u.extra, d.spare = u.extra+1, d.spare-1
	}
	d.recent[shape] = u
}

func (d *demand) endPeriod() {
	for shape, u := range d.recent {
		kept := min(u.extra, u.creates)
		d.spare += u.extra - kept
		if d.recent[shape] = (usage{extra: kept}); kept == 0 {
			delete(d.recent, shape)
		}
	}
}

func (d *demand) wanted(shape Shape) int {
	if shape == d.usual && shape.TemplateDigest != "" {
		return d.floor + d.recent[shape].extra
	}
	return d.recent[shape].extra
}

func (d *demand) shapes() []Shape { return slices.AppendSeq([]Shape{d.usual}, maps.Keys(d.recent)) }
