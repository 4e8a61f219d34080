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
	// maxBody is the most of one request that is kept in memory, to be searched or held.
	maxBody = 16 << 20
	// maxBuffered is the most of all a session's requests.
	maxBuffered = 64 << 20
	// bodyPatience is how long such a body may take to come.
	bodyPatience = 30 * time.Second

	bufferRule = "body-limit"
)

type readCloser struct {
	io.Reader
	io.Closer
}

// buffer reads the rest of the body into memory.
func (v *vetting) buffer() error {
	if v.whole != nil {
		return nil
	}
	if v.in.ContentLength > maxBody {
		return tooLarge()
	}
	var whole []byte
	if v.in.ContentLength != 0 {
		control := http.NewResponseController(v.w)
		_ = control.SetReadDeadline(time.Now().Add(bodyPatience))
		var err error
		whole, err = v.readAll(v.body)
		_ = control.SetReadDeadline(time.Time{})
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return &inject.Refusal{Status: http.StatusBadRequest, Rule: bufferRule, Reason: fmt.Sprintf("the policy needs the whole body, which has not come in %s", bodyPatience)}
		} else if err != nil {
			return err
		}
	}
	v.whole, v.body = &whole, readCloser{bytes.NewReader(whole), v.body}
	return nil
}

// readAll takes what it reads out of the session's allowance, until the request ends.
func (v *vetting) readAll(from io.Reader) (all []byte, _ error) {
	var taken int64
	v.releases = append(v.releases, func() { v.buffered.Release(taken) })
	piece := buffers.Get().(*buffer)
	defer buffers.Put(piece)
	for {
		n, err := from.Read(piece[:])
		if len(all)+n > maxBody {
			return nil, tooLarge()
		}
		if !v.buffered.TryAcquire(int64(n)) {
			return nil, &inject.Refusal{Status: http.StatusTooManyRequests, Rule: bufferRule, Reason: fmt.Sprintf("this session already has %d MiB of requests in the gateway; try again shortly", maxBuffered>>20)}
		}
		if all, taken = append(all, piece[:n]...), taken+int64(n); err == io.EOF {
			return all, nil
		} else if err != nil {
			return nil, err
		}
	}
}

func tooLarge() *inject.Refusal {
	return &inject.Refusal{Status: http.StatusRequestEntityTooLarge, Rule: bufferRule, Reason: fmt.Sprintf("the policy needs the whole body, which is over %d MiB", maxBody>>20)}
}
