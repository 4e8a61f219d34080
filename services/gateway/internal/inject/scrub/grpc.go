package scrub

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
)

const (
	compressedFlag = 0x01
	// knownFlags adds the last message of Connect and that of gRPC-Web.
	knownFlags = compressedFlag | 0x02 | 0x80
	// maxCompressedMessage bounds a message that must be unpacked whole, because its
	// length goes first. It is four times what gRPC's clients take by default.
	maxCompressedMessage = 16 << 20
)

// enveloped tells the types that are messages, each behind its flags and length.
func enveloped(contentType string) bool {
	contentType = strings.ToLower(contentType)
	return strings.HasPrefix(contentType, "application/connect+") ||
		strings.HasPrefix(contentType, "application/grpc") && !strings.HasPrefix(contentType, "application/grpc-web-text")
}

// messages masks each gRPC message by itself, so that none waits for the next.
// Compressed ones go on uncompressed, which a sender may choose for any message.
func (source Source) messages(from io.Reader, decode decoder) io.Reader {
	m := &masker{source: source}
	var left int64
	return &stepper{step: func(out *bytes.Buffer, scratch []byte) error {
		if left > 0 {
			return m.pass(out, from, scratch, &left, true)
		}
		var head [5]byte
		if _, err := io.ReadFull(from, head[:]); err != nil {
			return err
		}
		flags, size := head[0], int64(binary.BigEndian.Uint32(head[1:]))
		switch {
		case flags&^knownFlags != 0:
			return errors.New("a gRPC message has unknown flags")
		case flags&compressedFlag == 0:
			// In a body that only claims to be gRPC, these bytes may begin a secret.
			m.write(out, head[:], size == 0)
			left = size
			return nil
		case decode == nil:
			return errors.New("a gRPC message is compressed in a way that was not announced")
		}
		packed := &io.LimitedReader{R: from, N: size}
		message, err := io.ReadAll(io.LimitReader(decode.lazily(packed), maxCompressedMessage+1))
		if err != nil {
			return fmt.Errorf("unpack a gRPC message: %w", err)
		}
		if len(message) > maxCompressedMessage || packed.N > 0 {
			return fmt.Errorf("a compressed gRPC message is damaged or above %d MiB", maxCompressedMessage>>20)
		}
		out.Write(binary.BigEndian.AppendUint32([]byte{flags &^ compressedFlag}, uint32(len(message))))
		m.write(out, message, true)
		return nil
	}}
}
