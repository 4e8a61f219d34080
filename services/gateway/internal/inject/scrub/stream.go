package scrub

import (
	"bytes"
	"errors"
	"io"
)

const mask = '*'

// Source returns the values to search for. It is called again for each chunk of a stream, because a secret
// may be rotated while the stream is open.
type Source func() []*Needle

// Text returns text with the needles masked.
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

// write masks a chunk and outputs all of it except the tail, which may be the start of a needle. After the
// last chunk nothing is held back, and a new text may begin.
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

// pass copies and masks whatever has arrived of the next *left bytes. If last is set, those bytes end the
// text.
func (m *masker) pass(out *bytes.Buffer, from io.Reader, scratch []byte, left *int64, last bool) error {
	n, err := io.ReadAtLeast(from, scratch[:min(int64(len(scratch)), *left)], int(min(1, *left)))
	*left -= int64(n)
	m.write(out, scratch[:n], last && *left == 0)
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// stepReader is a reader that gets its data from repeated calls of step.
type stepReader struct {
	step func(out *bytes.Buffer, scratch []byte) error
	out  bytes.Buffer
	err  error
}

func (s *stepReader) Read(p []byte) (int, error) {
	for s.out.Len() == 0 && s.err == nil && len(p) > 0 {
		s.err = s.step(&s.out, p)
	}
	n, _ := s.out.Read(p)
	if s.out.Len() > 0 {
		return n, nil
	}
	return n, s.err
}

// stream masks everything that it reads. If the stream breaks, the held-back tail is dropped, because it
// may be most of a secret.
func (source Source) stream(from io.Reader) io.Reader {
	m := &masker{source: source}
	return &stepReader{step: func(out *bytes.Buffer, scratch []byte) error {
		n, err := from.Read(scratch)
		m.write(out, scratch[:n], errors.Is(err, io.EOF))
		return err
	}}
}
