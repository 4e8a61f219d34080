package process

import (
	"bytes"
	"io"
)

// A mark is markStart, a nonce, a semicolon, the typed line and markEnd. Terminals ignore such a
// sequence. The nonce keeps the content of a printed file from being taken for a mark.
const (
	markStart = "\x1b]7717;"
	markEnd   = '\a'
	// maxMark has room for the 1,024 characters that the hook sends. Anything longer is
	// treated as ordinary output.
	maxMark = 8 << 10
)

// markFilter passes output on without the marks in it.
type markFilter struct {
	out io.Writer
	// start is what a mark begins with. Without it, there are no marks.
	start []byte
	// replayed is how many of the next bytes are old output, whose marks need no reply.
	replayed uint64
	onMark   func(line string)

	held []byte // the beginning of what may be a mark
}

func (m *markFilter) Write(data []byte) (int, error) {
	if m.start == nil {
		return m.out.Write(data)
	}
	old := min(m.replayed, uint64(len(data)))
	m.replayed -= old
	if err := m.filter(data[:old], func(string) {}); err != nil {
		return 0, err
	}
	if err := m.filter(data[old:], m.onMark); err != nil {
		return 0, err
	}
	return len(data), nil
}

func (m *markFilter) filter(data []byte, onMark func(line string)) error {
	m.held = append(m.held, data...)
	for {
		at := bytes.Index(m.held, m.start)
		if at < 0 {
			// Only the first byte of a start is an escape.
			if at = bytes.LastIndexByte(m.held, m.start[0]); at < 0 || !bytes.HasPrefix(m.start, m.held[at:]) {
				at = len(m.held)
			}
			return m.pass(at)
		}
		if err := m.pass(at); err != nil {
			return err
		}
		line, _, whole := bytes.Cut(m.held[len(m.start):min(len(m.held), len(m.start)+maxMark)], []byte{markEnd})
		switch {
		case whole:
			m.held = m.held[len(m.start)+len(line)+1:]
			onMark(string(line))
		case len(line) < maxMark:
			return nil
		default:
			if err := m.pass(len(m.start) + maxMark); err != nil {
				return err
			}
		}
	}
}

// pass writes the first count bytes that are held.
func (m *markFilter) pass(count int) error {
	if count == 0 {
		return nil
	}
	_, err := m.out.Write(m.held[:count])
	m.held = m.held[count:]
	return err
}

// skip counts output that was lost.
func (m *markFilter) skip(count uint64) { m.replayed -= min(m.replayed, count) }
func (m *markFilter) flush() error      { return m.pass(len(m.held)) }
