package scrub

import (
	"bytes"
	"errors"
	"io"
)

const mask = '*'

// Source gives what to look for now. It is asked again for each piece of a stream,
// which may outlast a rotation.
type Source func() []*Needle

// Text is text with the needles masked.
func (source Source) Text(text string) string {
	var out bytes.Buffer
	(&masker{source: source}).write(&out, []byte(text), true)
	return out.String()
}

// masker masks a text that comes in pieces.
type masker struct {
	source Source
	held   []byte // the tail of the text so far
	masked int    // how much of that belongs to a needle that began earlier
}

// write takes a piece and gives out all but the tail. After the last piece of a
// text nothing is held, and another text may begin.
func (m *masker) write(out *bytes.Buffer, data []byte, last bool) {
	if len(m.held) > 0 {
		m.held = append(m.held, data...)
		data = m.held
	}
	base := out.Len()
	out.Write(data)
	result := out.Bytes()[base:]

	spans := [][2]int{{0, m.masked}}
	needles := m.source()
	for _, needle := range needles {
		needle.find(data, func(start, end int) { spans = append(spans, [2]int{start, end}) })
	}
	open := len(data)
	if !last {
		open = tailStart(data, needles)
	}
	m.masked = 0
	for _, span := range spans {
		for i := span[0]; i < span[1]; i++ {
			result[i] = mask
		}
		if span[0] <= open {
			m.masked = max(m.masked, span[1]-open)
		}
	}
	out.Truncate(base + open)
	m.held = append(m.held[:0], data[open:]...)
}

// pass moves what has arrived of the next *left bytes. They end a text if last is set.
func (m *masker) pass(out *bytes.Buffer, from io.Reader, scratch []byte, left *int64, last bool) error {
	n, err := io.ReadAtLeast(from, scratch[:min(int64(len(scratch)), *left)], int(min(1, *left)))
	*left -= int64(n)
	m.write(out, scratch[:n], last && *left == 0)
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// stepper makes a reader of a function that produces a little at a time.
type stepper struct {
	step func(out *bytes.Buffer, scratch []byte) error
	out  bytes.Buffer
	err  error
}

func (s *stepper) Read(p []byte) (int, error) {
	for s.out.Len() == 0 && s.err == nil && len(p) > 0 {
		s.err = s.step(&s.out, p)
	}
	n, _ := s.out.Read(p)
	if s.out.Len() > 0 {
		return n, nil
	}
	return n, s.err
}

// stream masks all of a reader. If that breaks off, what was held is dropped: it
// may be most of a secret.
func (source Source) stream(from io.Reader) io.Reader {
	m := &masker{source: source}
	return &stepper{step: func(out *bytes.Buffer, scratch []byte) error {
		n, err := from.Read(scratch)
		m.write(out, scratch[:n], errors.Is(err, io.EOF))
		return err
	}}
}
