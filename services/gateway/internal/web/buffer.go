package web

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/coppice/coppice/services/gateway/internal/inject"
)

const (
	// maxBody is the largest body that is buffered, to search it for tool calls or to wait for approval.
	maxBody = 16 << 20
	// maxBuffered limits the total of a session's buffered bodies.
	maxBuffered = 64 << 20
	// bodyTimeout is how long a body that must be buffered may take to arrive.
	bodyTimeout = 30 * time.Second

	bufferRule = "body-limit"
)

type readCloser struct {
	io.Reader
	io.Closer
}

// buffer reads the rest of the body into memory.
func (v *inspection) buffer() error {
	if v.fullBody != nil {
		return nil
	}
	if v.in.ContentLength > maxBody {
		return tooLarge()
	}
	var fullBody []byte
	if v.in.ContentLength != 0 {
		control := http.NewResponseController(v.w)
		_ = control.SetReadDeadline(time.Now().Add(bodyTimeout))
		var err error
		fullBody, err = v.readAll(v.body)
		_ = control.SetReadDeadline(time.Time{})
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return &inject.Refusal{Status: http.StatusBadRequest, Rule: bufferRule, Reason: fmt.Sprintf("the policy needs the whole body, which has not arrived within %s", bodyTimeout)}
		} else if err != nil {
			return err
		}
	}
	v.fullBody, v.body = &fullBody, readCloser{bytes.NewReader(fullBody), v.body}
	return nil
}

// readAll reads into memory. The bytes count against the session's maxBuffered until the request ends.
func (v *inspection) readAll(from io.Reader) (all []byte, _ error) {
	var taken int64
	v.releases = append(v.releases, func() { v.buffered.Release(taken) })
	chunk := buffers.Get().(*buffer)
	defer buffers.Put(chunk)
	for {
		n, err := from.Read(chunk[:])
		if len(all)+n > maxBody {
			return nil, tooLarge()
		}
		if !v.buffered.TryAcquire(int64(n)) {
			return nil, &inject.Refusal{Status: http.StatusTooManyRequests, Rule: bufferRule, Reason: fmt.Sprintf("this session already has %d MiB of requests in the gateway; try again shortly", maxBuffered>>20)}
		}
		if all, taken = append(all, chunk[:n]...), taken+int64(n); err == io.EOF {
			return all, nil
		} else if err != nil {
			return nil, err
		}
	}
}

func tooLarge() *inject.Refusal {
	return &inject.Refusal{Status: http.StatusRequestEntityTooLarge, Rule: bufferRule, Reason: fmt.Sprintf("the policy needs the whole body, which is over %d MiB", maxBody>>20)}
}
