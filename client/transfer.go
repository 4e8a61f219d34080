package client

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/filename"
	"github.com/coppice/coppice/internal/payload"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	uploadChunk = 512 << 10
	// uploadDepth is how many chunks may await their acknowledgement.
	uploadDepth = 8
)

// TransferOptions adjusts an upload or a download. Every field is optional.
type TransferOptions struct {
	// User is whose rights apply in the sandbox. The default is the template's.
	User string
	// Privileged ignores file permissions. New files are still owned by User.
	Privileged bool
	// Mode is an uploaded file's permission bits, as chmod takes them. Nil keeps
	// those of the file that is replaced, or else is 0644.
	Mode *uint32
	// Archive says that the path is a directory and the bytes are a tar archive.
	Archive bool
	// Exact makes an archive keep owners, set-id bits and extended attributes.
	Exact bool
	// Attributes are an uploaded file's extended attributes under "user.".
	Attributes map[string]string
	// Snapshot is the id or name of a snapshot to download from, in place of the
	// session's present files.
	Snapshot string
	// OnProgress is told how many bytes have arrived so far.
	OnProgress func(bytes uint64)
}

func (o TransferOptions) report(bytes uint64) {
	if o.OnProgress != nil {
		o.OnProgress(bytes)
	}
}

// Locate names a path as the options' user sees it.
func (o TransferOptions) Locate(path string) *coppicev1.Location {
	location := Locate(path, o.User)
	location.Privileged = o.Privileged
	return location
}

// Locate names a path, which need not be UTF-8, as a user sees it.
func Locate(path, user string) *coppicev1.Location {
	location := &coppicev1.Location{User: user}
	location.Path, location.RawPath = filename.ToFields(path)
	return location
}

// closeWait is how long an interrupted transfer waits for the session to free it.
const closeWait = 500 * time.Millisecond

// transfer retries an upload or a download. If the caller abandons it, transfer closes it in
// the background, because the server would otherwise keep it open to be resumed.
func (c *Client) transfer(ctx context.Context, session, requestID string, attempt func(ctx context.Context, progressed func()) error) error {
	var callerFailed bool
	err := c.withRetries(ctx, func(ctx context.Context, progressed func()) error {
		err := attempt(ctx, progressed)
		_, callerFailed = errors.AsType[callerError](err)
		return err
	})
	if callerFailed || err != nil && ctx.Err() != nil {
		closed := make(chan struct{})
		go func() {
			defer close(closed)
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), defaultRetryFor)
			defer cancel()
			// If this fails, the transfer closes by itself in five minutes.
			_, _ = c.Files.CloseTransfer(ctx, &coppicev1.CloseTransferRequest{Session: session, TransferRequestId: requestID})
		}()
		// The caller may be about to exit.
		select {
		case <-closed:
		case <-time.After(closeWait):
		}
	}
	return err
}

// Download writes a session's file to w, and resumes after an outage. After an
// error, w may hold a part of the file.
func (c *Client) Download(ctx context.Context, session, path string, w io.Writer, options TransferOptions) error {
	requestID := rand.Text()
	var offset, epoch uint64
	return c.transfer(ctx, session, requestID, func(ctx context.Context, progressed func()) error {
		stream, err := c.Files.ReadFile(ctx, &coppicev1.ReadFileRequest{
			RequestId: requestID, Session: session, Location: options.Locate(path),
			Archive: options.Archive, Exact: options.Exact, Offset: offset, Epoch: epoch, Snapshot: options.Snapshot,
		}, pooled)
		if err != nil {
			return err
		}
		for {
			response, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			epoch, options.Snapshot = response.GetEpoch(), response.GetSnapshotId()
			if len(response.GetData()) == 0 {
				continue
			}
			progressed()
			if _, err := w.Write(response.GetData()); err != nil {
				return callerError{err}
			}
			offset += uint64(len(response.GetData()))
			payload.Free(response.GetData())
			options.report(offset)
		}
	})
}

// Upload writes all of r to a session's file, and creates its parent directories. It
// resumes after an outage. The file changes only once all of r has arrived.
func (c *Client) Upload(ctx context.Context, session, path string, r io.Reader, options TransferOptions) error {
	u := upload{source: r, options: options}
	requestID := rand.Text()
	return c.transfer(ctx, session, requestID, func(ctx context.Context, progressed func()) error {
		stream, err := c.Files.WriteFile(ctx, pooled)
		if err != nil {
			return err
		}
		return u.send(stream, progressed, &coppicev1.WriteFileHeader{
			RequestId: requestID, Session: session, Location: options.Locate(path),
			Archive: options.Archive, Exact: options.Exact, Mode: options.Mode, Attributes: options.Attributes, Epoch: u.epoch,
		})
	})
}

// upload keeps each chunk until it is acknowledged, to send it again on the next
// stream. So its source need not be able to seek.
type upload struct {
	source  io.Reader
	options TransferOptions

	pending [][]byte // read, but not acknowledged
	spare   []byte   // acknowledged, and free to be read into
	offset  uint64   // where pending begins
	ended   bool     // source has no more
	epoch   uint64
}

func (u *upload) readChunk() error {
	chunk := bytes.NewBuffer(u.spare[:0])
	if u.spare = nil; len(u.pending) > 0 {
		// This is not a small file, so allocate the whole chunk at once.
		chunk.Grow(uploadChunk + bytes.MinRead)
	}
	_, err := chunk.ReadFrom(io.LimitReader(u.source, uploadChunk))
	u.pending, u.ended = append(u.pending, chunk.Bytes()), chunk.Len() < uploadChunk
	return err
}

// send runs one stream until the upload is done or the stream breaks.
func (u *upload) send(stream coppicev1.FileService_WriteFileClient, progressed func(), header *coppicev1.WriteFileHeader) error {
	sent, next := 0, u.offset // how much of pending this stream has carried
	broken := false
	for !u.ended || len(u.pending) > 0 {
		if !broken && sent == len(u.pending) && sent < uploadDepth && !u.ended {
			if err := u.readChunk(); err != nil {
				return callerError{err}
			}
		}
		if !broken && sent < len(u.pending) {
			chunk := u.pending[sent]
			sent++
			err := stream.Send(&coppicev1.WriteFileRequest{Header: header, Offset: next, Data: chunk, Last: u.ended && sent == len(u.pending)})
			// If Send returned io.EOF, Recv returns the real error.
			if broken = errors.Is(err, io.EOF); err != nil && !broken {
				return err
			}
			header, next = nil, next+uint64(len(chunk))
			continue
		}
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) || err == nil && sent == 0 {
			return status.Error(codes.Internal, "the server lost track of the upload: try it again")
		} else if err != nil {
			return err
		}
		progressed()
		u.offset += uint64(len(u.pending[0]))
		u.spare, u.pending, u.epoch = u.pending[0], u.pending[1:], response.GetEpoch()
		sent--
		u.options.report(u.offset)
	}
	return nil
}
