package scrub

// minTail is more than most tokens take up, so that it tells nothing of their length.
const minTail = 256

// breaks is a set of the kinds of bytes that records in a stream end with, and that
// few secrets hold.
type breaks uint8

const (
	control   breaks = 1 << iota // Line ends are among these.
	separator                    // A space, or what closes JSON or XML.
)

func breakOf(b byte) breaks {
	switch {
	case b < ' ':
		return control
	case b == ' ' || b == '}' || b == ']' || b == '>':
		return separator
	}
	return 0
}

// tailStart is where the part of data begins that must wait for more. A guest sees
// that place, so it must not depend on whether the data begins a needle: a value
// could be guessed a byte at a time. All that it tells of the needles is which kinds
// of break they hold, and the power of two above the longest.
func tailStart(data []byte, needles []*Needle) int {
	size, inside := 0, breaks(0)
	for _, needle := range needles {
		inside |= needle.breaks
		for size < needle.longest {
			size = max(minTail, 2*size)
		}
	}
	start := len(data)
	for start > max(0, len(data)-size) && breakOf(data[start-1])&^inside == 0 {
		start--
	}
	return start
}
