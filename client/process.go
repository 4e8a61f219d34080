package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/payload"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// inputChunk is the most input that one call carries.
const inputChunk = 256 << 10

// Streams connects a process to the caller. Every field is optional.
type Streams struct {
	// Stdin is sent to the process, whose input is closed at its end. A process
	// takes input from one caller at a time. A Read that is in progress when the
	// process ends is not interrupted.
	Stdin io.Reader
	// Stdout and Stderr get the output, with no byte repeated. They are never
	// written to at the same time. Nil discards.
	Stdout, Stderr io.Writer
	// OnProcess is called once, before any output.
	OnProcess func(*coppicev1.Process)
	// OnGap is called where output was lost. Without it, the call continues to
	// the end and then returns a *GapError.
	OnGap func(*coppicev1.Gap)
}

// Result is how far a process was followed. It is filled in after an error too.
type Result struct {
	// Process is the process as it was first seen, or nil if it never was.
	Process *coppicev1.Process
	// Cursor is where to Attach for the output that has not been written.
	Cursor *coppicev1.Cursor
	// Exit is how the process ended, or nil if its end was not reached.
	Exit *coppicev1.Exit
	// Loss is set if this was the first call since the session lost its processes, or
	// some of their work, as in a crash.
	Loss *coppicev1.Loss
}

// GapError says that a process was followed to its end, but that some of its
// output was no longer held.
type GapError struct {
	StdoutBytes, StderrBytes uint64
}

func (e *GapError) Error() string {
	return fmt.Sprintf("%d bytes of standard output and %d of standard error were lost because nobody read them in time",
		e.StdoutBytes, e.StderrBytes)
}

// Start starts a command in the background. To give it input through Attach,
// set command.Stdin.
func (c *Client) Start(ctx context.Context, session string, command *coppicev1.Command) (*coppicev1.Process, error) {
	response, err := c.Processes.StartProcess(ctx, &coppicev1.StartProcessRequest{Session: session, Command: command})
	return response.GetProcess(), err
}

// Run starts a command, once, and follows it to its end across outages. An exit
// code other than zero is not an error. If ctx ends or a writer fails, the
// process runs on: attach to it again, or signal it.
func (c *Client) Run(ctx context.Context, session string, command *coppicev1.Command, streams Streams) (Result, error) {
	return c.run(ctx, session, command, streams, false)
}

// RunWithUndo is Run with a snapshot of the disk first, so that
// Sessions.UndoCommand can take the command back in any session.
func (c *Client) RunWithUndo(ctx context.Context, session string, command *coppicev1.Command, streams Streams) (Result, error) {
	return c.run(ctx, session, command, streams, true)
}

func (c *Client) run(ctx context.Context, session string, command *coppicev1.Command, streams Streams, undo bool) (Result, error) {
	if streams.Stdin != nil && command != nil {
		command = proto.CloneOf(command)
		command.Stdin = true
	}
	f := follower{client: c, session: session, streams: streams,
		start: &coppicev1.RunProcessRequest{RequestId: rand.Text(), Session: session, Command: command, Undo: undo}}
	return f.follow(ctx)
}

// Attach follows a process as Run does. A nil cursor means the beginning.
func (c *Client) Attach(ctx context.Context, session, processID string, from *coppicev1.Cursor, streams Streams) (Result, error) {
	f := follower{client: c, session: session, streams: streams, processID: processID, result: Result{Cursor: from}}
	return f.follow(ctx)
}

// follower reads one process's output, and opens a new stream whenever one breaks.
type follower struct {
	client  *Client
	session string
	streams Streams

	start     *coppicev1.RunProcessRequest // nil once the process is known
	processID string
	result    Result
	lost      GapError
}

func (f *follower) follow(ctx context.Context) (Result, error) {
	var loss atomic.Pointer[coppicev1.Loss]
	ctx, cancel := context.WithCancel(OnLoss(shareShutdown(ctx), loss.Store))
	defer cancel()
	inputFailed := make(chan error, 1)
	startInput := func(process *coppicev1.Process, epoch uint64) {
		go func() {
			if err := f.sendInput(ctx, process, epoch); err != nil && ctx.Err() == nil {
				inputFailed <- err
				cancel()
			}
		}()
	}
	err := f.client.withRetries(ctx, func(ctx context.Context, progressed func()) error {
		next, err := f.open(ctx)
		if err != nil {
			return err
		}
		for f.result.Exit == nil {
			output, err := next()
			if errors.Is(err, io.EOF) {
				return status.Error(codes.Internal, "the output ended before the process did: attach to it again")
			} else if err != nil {
				return err
			}
			progressed()
			if process := output.GetProcess(); process != nil && f.result.Process == nil {
				f.found(process)
				if f.streams.Stdin != nil {
					startInput(process, output.GetCursor().GetEpoch())
				}
			}
			if err := f.deliver(output); err != nil {
				return callerError{err}
			}
		}
		return nil
	})
	switch {
	case err != nil && len(inputFailed) > 0:
		err = <-inputFailed
	case f.lost != GapError{}:
		err = errors.Join(err, &f.lost)
	}
	f.result.Loss = loss.Load()
	return f.result, err
}

// open starts the stream that continues from where the last one broke.
func (f *follower) open(ctx context.Context) (func() (*coppicev1.Output, error), error) {
	if f.start != nil {
		stream, err := f.client.Processes.RunProcess(ctx, f.start, pooled)
		return func() (*coppicev1.Output, error) {
			response, err := stream.Recv()
			return response.GetOutput(), cmp.Or(err, waitForSession(ctx, response.GetWaiting()))
		}, err
	}
	stream, err := f.client.Processes.AttachProcess(ctx,
		&coppicev1.AttachProcessRequest{Session: f.session, ProcessId: f.processID, Cursor: f.result.Cursor, Wait: f.result.Process != nil}, pooled)
	return func() (*coppicev1.Output, error) {
		response, err := stream.Recv()
		return response.GetOutput(), cmp.Or(err, waitForSession(ctx, response.GetWaiting()))
	}, err
}

func (f *follower) found(process *coppicev1.Process) {
	f.start, f.processID, f.result.Process = nil, process.GetId(), process
	if f.streams.OnProcess != nil {
		f.streams.OnProcess(process)
	}
}

// deliver passes one message to the caller, and advances the cursor past what was written.
func (f *follower) deliver(output *coppicev1.Output) (err error) {
	cursor := output.GetCursor()
	var unwritten uint64
	switch step := output.GetStep().(type) {
	case *coppicev1.Output_Stdout:
		if unwritten, err = write(f.streams.Stdout, step.Stdout); cursor != nil {
			cursor.StdoutOffset -= unwritten
		}
	case *coppicev1.Output_Stderr:
		if unwritten, err = write(f.streams.Stderr, step.Stderr); cursor != nil {
			cursor.StderrOffset -= unwritten
		}
	case *coppicev1.Output_Gap:
		if f.streams.OnGap != nil {
			f.streams.OnGap(step.Gap)
		} else {
			f.lost.StdoutBytes += step.Gap.GetStdoutBytes()
			f.lost.StderrBytes += step.Gap.GetStderrBytes()
		}
	case *coppicev1.Output_Exit:
		f.result.Exit = step.Exit
	}
	if cursor != nil {
		f.result.Cursor = cursor
	}
	return err
}

func write(w io.Writer, data []byte) (unwritten uint64, err error) {
	defer payload.Free(data)
	if w == nil {
		return 0, nil
	}
	n, err := w.Write(data)
	return uint64(len(data) - n), err
}

// sendInput copies Stdin to the process. Each write names its offset, so that a
// repeated one takes effect once.
func (f *follower) sendInput(ctx context.Context, process *coppicev1.Process, epoch uint64) error {
	buffer := make([]byte, inputChunk)
	for offset, ended := process.GetInputOffset(), false; !ended; {
		n, err := f.streams.Stdin.Read(buffer)
		if ended = errors.Is(err, io.EOF); err != nil && !ended {
			return fmt.Errorf("read standard input: %w", err)
		}
		if n == 0 && !ended {
			continue
		}
		_, err = f.client.Processes.WriteInput(ctx, &coppicev1.WriteInputRequest{
			Session: f.session, ProcessId: process.GetId(), Epoch: epoch,
			Offset: proto.Uint64(offset), Data: buffer[:n], Close: ended,
		})
		if code := status.Code(err); code == codes.FailedPrecondition || code == codes.NotFound {
			// As with a pipe, a process need not read all its input. Any other
			// problem shows up on the output stream.
			return nil
		} else if err != nil {
			return err
		}
		offset += uint64(n)
	}
	return nil
}
