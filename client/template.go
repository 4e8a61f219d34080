package client

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxImportRestarts limits the retries of an import that keeps failing part way through.
	maxImportRestarts = 5
	// leftoverTime is how long the remains of an interrupted import may count against a quota.
	leftoverTime = 20 * time.Second
)

// Layer writes one layer of an image, as a tar archive that is not compressed. It is
// called again after an outage.
type Layer func(context.Context, io.Writer) error

// ImportTemplate makes a template from an image's layers, lowest first.
func (c *Client) ImportTemplate(ctx context.Context, spec *coppicev1.TemplateSpec, layers ...Layer) (template *coppicev1.Template, _ error) {
	var restarts int
	var interrupted time.Time
	err := c.withRetries(ctx, func(ctx context.Context, progressed func()) (err error) {
		began := time.Now()
		template, err = c.importOnce(ctx, spec, layers)
		// An import can take longer than the retry limit, so one that made progress resets it.
		if time.Since(began) > settledAfter && restarts < maxImportRestarts {
			restarts++
			progressed()
		}
		switch code := status.Code(err); {
		case code == codes.Unavailable:
			interrupted = time.Now()
		case code == codes.ResourceExhausted && began.Sub(interrupted) < leftoverTime:
			return status.Error(codes.Unavailable, status.Convert(err).Message())
		}
		return err
	})
	return template, err
}

func (c *Client) importOnce(ctx context.Context, spec *coppicev1.TemplateSpec, layers []Layer) (*coppicev1.Template, error) {
	stream, err := c.Templates.ImportTemplate(ctx)
	if err != nil {
		return nil, err
	}
	w := &layerWriter{stream: stream}
	w.failed = stream.Send(&coppicev1.ImportTemplateRequest{Spec: spec})
	for _, layer := range layers {
		if w.failed != nil {
			break
		}
		if err := layer(ctx, w); err != nil && w.failed == nil {
			return nil, callerError{err}
		}
		w.flush(true)
	}
	// If Send returned io.EOF, CloseAndRecv returns the real error.
	if w.failed != nil && !errors.Is(w.failed, io.EOF) {
		return nil, w.failed
	}
	response, err := stream.CloseAndRecv()
	return response.GetTemplate(), err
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
