package scrub

// minTail is longer than most tokens, so that the tail's size does not reveal their length.
const minTail = 256

// delimiters is a set of kinds of bytes that end records in a stream, and that few secrets contain.
type delimiters uint8

const (
	control   delimiters = 1 << iota // Line ends are among these.
	separator                        // A space, or what closes JSON or XML.
)

func delimiterOf(b byte) delimiters {
	switch {
	case b < ' ':
		return control
	case b == ' ' || b == '}' || b == ']' || b == '>':
		return separator
	}
	return 0
}

// tailStart returns the offset from which data is held back until more arrives. The guest can observe it,
// so it must not depend on whether the data starts a needle, or a secret could be guessed one byte at a
// time. It reveals only which kinds of delimiter the needles contain, and their longest length rounded up
// to a power of two.
func tailStart(data []byte, needles []*Needle) int {
	size, inside := 0, delimiters(0)
	for _, needle := range needles {
		inside |= needle.delimiters
		for size < needle.longest {
			size = max(minTail, 2*size)
		}
	}
	start := len(data)
	for start > max(0, len(data)-size) && delimiterOf(data[start-1])&^inside == 0 {
		start--
	}
	return start
}
