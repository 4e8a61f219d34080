package scrub

import (
	"bufio"
	"bytes"
	"errors"
	"io"

	"github.com/gobwas/ws"
)

// frames masks the messages of a WebSocket server, across their fragments.
type frames struct {
	from   io.Reader
	masker masker
	header ws.Header // of the data frame under way; its length is what is left
}

func (source Source) frames(from io.Reader) io.Reader {
	f := &frames{from: bufio.NewReader(from), masker: masker{source: source}}
	return &stepReader{step: f.step}
}

func (f *frames) step(out *bytes.Buffer, scratch []byte) error {
	if f.header.Length == 0 {
		header, err := ws.ReadHeader(f.from)
		switch {
		case err != nil:
			return err
		case header.Masked || header.Rsv != 0 || header.OpCode.IsReserved():
			return errors.New("a WebSocket frame is masked or uses an extension")
		case header.OpCode.IsControl():
			return f.control(out, header)
		}
		f.header = header
		if header.Fin {
			header.Length += int64(len(f.masker.held))
			_ = ws.WriteHeader(out, header) // Writing to a buffer cannot fail.
		}
	}
	if f.header.Fin {
		return f.masker.pass(out, f.from, scratch, &f.header.Length, true)
	}
	// The length of a non-final fragment's output is not known in advance, so each chunk of it is sent as
	// a separate fragment.
	var piece bytes.Buffer
	if err := f.masker.pass(&piece, f.from, scratch, &f.header.Length, false); err != nil {
		return err
	}
	frame := ws.NewFrame(f.header.OpCode, false, piece.Bytes())
	f.header.OpCode = ws.OpContinuation
	return ws.WriteFrame(out, frame)
}

// control passes a ping, pong or close, which may come between fragments.
func (f *frames) control(out *bytes.Buffer, header ws.Header) error {
	if header.Length > ws.MaxControlFramePayloadSize {
		return ws.ErrProtocolControlPayloadOverflow
	}
	payload := make([]byte, header.Length)
	if _, err := io.ReadFull(f.from, payload); err != nil {
		return err
	}
	return ws.WriteFrame(out, ws.Frame{Header: header, Payload: []byte(f.masker.source.Text(string(payload)))})
}
