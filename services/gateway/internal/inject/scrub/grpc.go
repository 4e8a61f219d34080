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
	// knownFlags also has the flags that mark the last message in Connect and in gRPC-Web.
	knownFlags = compressedFlag | 0x02 | 0x80
	// maxCompressedMessage limits a compressed message, which must be decompressed in memory because its
	// length is sent first. It is four times the default limit of gRPC clients.
	maxCompressedMessage = 16 << 20
)

// isEnveloped reports whether a content type is a sequence of messages, each prefixed by flags and a
// length.
func isEnveloped(contentType string) bool {
	contentType = strings.ToLower(contentType)
	return strings.HasPrefix(contentType, "application/connect+") ||
		strings.HasPrefix(contentType, "application/grpc") && !strings.HasPrefix(contentType, "application/grpc-web-text")
}

// messages masks each gRPC message separately, so that none is delayed by the next. Compressed messages
// are forwarded uncompressed, which gRPC allows for any message.
func (source Source) messages(from io.Reader, decode decoder) io.Reader {
	m := &masker{source: source}
	var left int64
	return &stepReader{step: func(out *bytes.Buffer, scratch []byte) error {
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
		message, err := io.ReadAll(io.LimitReader(decode.lazyReader(packed), maxCompressedMessage+1))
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
