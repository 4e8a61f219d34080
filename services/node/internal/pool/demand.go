package pool

import (
	"maps"
	"slices"
	"time"
)

// demandPeriod is how long creates are counted before the pool shrinks to them.
const demandPeriod = time.Minute

// demand decides how many warm sandboxes of each shape to keep. Each pool miss adds one,
// except a shape's first create, which may be a one-off. The extra sandboxes are dropped
// after a period with fewer creates.
type demand struct {
	// defaultShape always has at least minimum. spare is how many more may be added, over all shapes.
	defaultShape   Shape
	minimum, spare int
	recent         map[Shape]usage
}

type usage struct{ creates, extra int }

func newDemand(size, growth int) demand {
	return demand{minimum: size, spare: size * (growth - 1), recent: map[Shape]usage{}}
}

func (d *demand) recordCreate(shape Shape, missed bool) {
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
	if shape == d.defaultShape && shape.TemplateDigest != "" {
		return d.minimum + d.recent[shape].extra
	}
	return d.recent[shape].extra
}

func (d *demand) shapes() []Shape {
	return slices.AppendSeq([]Shape{d.defaultShape}, maps.Keys(d.recent))
}
