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
	// maxBuildRestarts limits the retries of a build that keeps failing part way through.
	maxBuildRestarts = 5
	// leftoverTime is how long the remains of an interrupted build may count against a quota.
	leftoverTime = 20 * time.Second
)

// Layer writes one layer of an image, as a tar archive that is not compressed. It is
// called again after an outage.
type Layer func(context.Context, io.Writer) error

// ImportTemplate makes a template from an image's layers, lowest first.
func (c *Client) ImportTemplate(ctx context.Context, spec *coppicev1.TemplateSpec, layers ...Layer) (*coppicev1.Template, error) {
	return c.buildTemplate(ctx, func(ctx context.Context) (*coppicev1.Template, error) { return c.importOnce(ctx, spec, layers) })
}

// CopyTemplate makes a template with the files of another, which is given by name or digest.
func (c *Client) CopyTemplate(ctx context.Context, spec *coppicev1.TemplateSpec, original string) (*coppicev1.Template, error) {
	return c.buildTemplate(ctx, func(ctx context.Context) (*coppicev1.Template, error) {
		copied, err := c.Templates.CopyTemplate(ctx, &coppicev1.CopyTemplateRequest{Spec: spec, Template: original}, onlyOnce{})
		return copied.GetTemplate(), err
	})
}

// buildTemplate repeats a build after an outage, and waits for what the interrupted one has left.
func (c *Client) buildTemplate(ctx context.Context, build func(context.Context) (*coppicev1.Template, error)) (template *coppicev1.Template, _ error) {
	var restarts int
	var interrupted time.Time
	err := c.withRetries(ctx, func(ctx context.Context, progressed func()) (err error) {
		began := time.Now()
		template, err = build(ctx)
		// A build can take longer than the retry limit, so one that made progress resets it.
		if time.Since(began) > settledAfter && restarts < maxBuildRestarts {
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
