// Package filewrite writes the content of files that are copied into or out of a session, so that
// holes stay holes and an existing file keeps its identity.
package filewrite

import (
	"bytes"
	"io"
	"os"
)

const blockSize = 4096

var zeros [blockSize]byte

// Fill has write produce the content of an empty file. Blocks of zeros become holes.
func Fill(file *os.File, write func(io.Writer) error) error {
	w := &sparseWriter{file: file}
	if err := write(w); err != nil || w.written == w.offset {
		return err
	}
	return file.Truncate(w.offset)
}

// Copy is Fill from a reader. buffer may be nil.
func Copy(file *os.File, content io.Reader, buffer []byte) error {
	return Fill(file, func(w io.Writer) error {
		_, err := io.CopyBuffer(w, content, buffer)
		return err
	})
}

type sparseWriter struct {
	file *os.File
	// offset is that of the next byte, and written is the end of the last that was not skipped.
	offset, written int64
}

func (w *sparseWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		rest = rest[w.advance(w.span(rest, true)):]
		if n := w.span(rest, false); n > 0 {
			if _, err := w.file.WriteAt(rest[:n], w.offset); err != nil {
				return len(p) - len(rest), err
			}
			rest = rest[w.advance(n):]
			w.written = w.offset
		}
	}
	return len(p), nil
}

func (w *sparseWriter) advance(n int) int {
	w.offset += int64(n)
	return n
}

// span returns the length of the blocks at the start of p that are all zeros, or that are not.
func (w *sparseWriter) span(p []byte, zero bool) (n int) {
	for n < len(p) {
		size := min(len(p)-n, blockSize-int((w.offset+int64(n))%blockSize))
		if bytes.Equal(p[n:n+size], zeros[:size]) != zero {
			break
		}
		n += size
	}
	return n
}
