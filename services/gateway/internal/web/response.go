package web

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"sync"

	"github.com/coppice/coppice/services/gateway/internal/activity"
	"github.com/coppice/coppice/services/gateway/internal/headercase"
	"github.com/coppice/coppice/services/gateway/internal/relay"
)

type buffer [32 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// respond streams a response to the guest. The header is flushed early only if the length is unknown,
// because gRPC needs an empty response to be a single frame.
func respond(w http.ResponseWriter, response *http.Response, streaming bool) error {
	header, control := w.Header(), http.NewResponseController(w)
	header["Content-Type"], header["Date"] = nil, nil // Or net/http would add its own.
	maps.Copy(header, response.Header)
	w.WriteHeader(response.StatusCode)
	if streaming {
		if err := control.Flush(); err != nil {
			return err
		}
	}
	chunk := buffers.Get().(*buffer)
	defer buffers.Put(chunk)
	for {
		n, readErr := response.Body.Read(chunk[:])
		if n > 0 {
			if _, err := w.Write(chunk[:n]); err != nil {
				return err
			}
		}
		if readErr == io.EOF {
			break
		}
		if err := errors.Join(readErr, control.Flush()); err != nil {
			return err
		}
	}
	for name, values := range response.Trailer {
		header[http.TrailerPrefix+name] = values
	}
	return nil
}

// switchProtocols relays between the guest and a host that has accepted a WebSocket.
func switchProtocols(ctx context.Context, request *activity.Transfer, w http.ResponseWriter, in *http.Request, response *http.Response, sentHeader *headercase.Recording) error {
	host, ok := response.Body.(io.ReadWriteCloser)
	if !ok || !isWebSocket(in.Header) || !isWebSocket(response.Header) {
		return errors.New("the host switched to a protocol that was not asked for")
	}
	guest, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	sentHeader.Restore(response.Header)
	// A failure to write shows in Flush.
	fmt.Fprint(buffered, "HTTP/1.1 101 Switching Protocols\r\n")
	_ = response.Header.Write(buffered)
	fmt.Fprint(buffered, "\r\n")
	if buffered.Flush() == nil {
		relay.Copy(ctx, request, guest, buffered.Reader, host)
	}
	_ = guest.Close()
	return nil
}
