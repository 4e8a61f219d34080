package client

import (
	"context"
	"errors"
	"io"
	"time"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxImportRestarts ends an import that always gets some way and then fails.
const maxImportRestarts = 5

// Layer writes one layer of an image, as a tar archive that is not compressed. It is
// called again after an outage.
type Layer func(context.Context, io.Writer) error

// ImportTemplate makes a template from an image's layers, lowest first.
func (c *Client) ImportTemplate(ctx context.Context, spec *coppicev1.TemplateSpec, layers ...Layer) (template *coppicev1.Template, _ error) {
	restarts := 0
	err := c.repeat(ctx, func(ctx context.Context, progressed func()) error {
		// An import can take longer than an outage may, so the next outage is counted anew.
		defer func(began time.Time) {
			if time.Since(began) > settledAfter && restarts < maxImportRestarts {
				restarts++
				progressed()
			}
		}(time.Now())
		stream, err := c.Templates.ImportTemplate(ctx)
		if err != nil {
			return err
		}
		w := &layerWriter{stream: stream}
		w.failed = stream.Send(&coppicev1.ImportTemplateRequest{Spec: spec})
		for _, layer := range layers {
			if w.failed != nil {
				break
			}
			if err := layer(ctx, w); err != nil && w.failed == nil {
				return callerError{err}
			}
			w.flush(true)
		}
		// After io.EOF it is CloseAndRecv that gives the reason.
		if w.failed != nil && !errors.Is(w.failed, io.EOF) {
			return w.failed
		}
		response, err := stream.CloseAndRecv()
		template = response.GetTemplate()
		return err
	})
	return template, err
}

type layerWriter struct {
	stream  coppicev1.TemplateService_ImportTemplateClient
	pending []byte
	failed  error
}

func (w *layerWriter) Write(p []byte) (written int, _ error) {
	for written < len(p) && w.failed == nil {
		n := min(len(p)-written, uploadChunk-len(w.pending))
		if w.pending, written = append(w.pending, p[written:written+n]...), written+n; len(w.pending) == uploadChunk {
			w.flush(false)
		}
	}
	return written, w.failed
}

func (w *layerWriter) flush(last bool) {
	if w.failed == nil {
		w.failed = w.stream.Send(&coppicev1.ImportTemplateRequest{Data: w.pending, EndOfLayer: last})
	}
	w.pending = make([]byte, 0, uploadChunk)
}
