// Package process runs commands and keeps track of them.
package process

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/guest/internal/awake"
	"github.com/coppice/coppice/guest/internal/cgroup"
	"github.com/coppice/coppice/guest/internal/fault"
	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/writeback"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// drainWait is how long an exit's report waits for the last output. The offsets reported with the
// exit then cover everything that the main process wrote, unless a reader has stalled.
const drainWait = 100 * time.Millisecond

// Process is a command: a main process and all its descendants.
type Process struct {
	Input  *stream.Input
	Output *stream.Output

	id      string
	number  uint64 // position in the order of starts
	pid     int
	started *timestamppb.Timestamp
	group   cgroup.Group
	stdio   *stdio
	timeout *awake.Timer
	drained chan struct{}
	// reported is closed once the exit has had time to reach the caller.
	reported chan struct{}
	// lingering counts the outputs that are still waiting for descendants to write.
	lingering sync.WaitGroup
	// cutShort is set if descendants were still writing when that wait ended.
	cutShort atomic.Bool
	// followed is set if a caller started the command in order to wait for its exit.
	followed bool
	// outOfMemory is set once a kill for lack of memory has been recorded.
	outOfMemory atomic.Bool

	mu         sync.Mutex
	command    *coppicev1.Command
	killReason coppicev1.ExitReason
	exit       *coppicev1.Exit
}

// Describe returns the process as callers see it.
func (p *Process) Describe() *coppicev1.Process {
	p.mu.Lock()
	defer p.mu.Unlock()
	written := p.Output.Written()
	return &coppicev1.Process{
		Id: p.id, Pid: uint32(p.pid), Command: p.command, StartTime: p.started, Exit: p.exit,
		InputOffset: p.Input.Offset(), StdoutOffset: written[stream.Stdout], StderrOffset: written[stream.Stderr],
	}
}

// Signal signals the command's remaining processes. As on any machine, terminal signals skip
// daemons that have left the command's session. On a terminal, SIGHUP goes only to the main
// process's group, and a shell forwards it to the jobs that it still owns.
func (p *Process) Signal(signal unix.Signal) error {
	var leaderOf func(pid int) (int, error)
	ownLeader := p.pid
	if p.stdio.terminal == nil {
		ownLeader, _ = unix.Getsid(0)
	}
	switch {
	case signal == unix.SIGHUP && p.stdio.terminal != nil:
		leaderOf = unix.Getpgid
	case signal == unix.SIGHUP || signal == unix.SIGINT || signal == unix.SIGQUIT:
		leaderOf = unix.Getsid
	default:
		return fault.Wrap(p.group.Signal(signal), "signal process %q", p.id)
	}
	return fault.Wrap(p.group.SignalSome(signal, func(pid int) bool {
		// The main process may have started a session of its own.
		leader, err := leaderOf(pid)
		return err == nil && (leader == ownLeader || leader == p.pid)
	}), "signal process %q", p.id)
}

// Resize changes the size of the process's terminal.
func (p *Process) Resize(size *coppicev1.TerminalSize) error {
	if p.stdio.terminal == nil {
		return status.Errorf(codes.FailedPrecondition, "process %q has no terminal: start it with one", p.id)
	}
	if resize(p.stdio.terminal, size) != nil {
		return status.Errorf(codes.FailedPrecondition, "process %q has ended, and its terminal with it", p.id)
	}
	return nil
}

// kill kills all of the command's processes, and records why.
func (p *Process) kill(reason coppicev1.ExitReason) {
	p.mu.Lock()
	p.killReason = cmp.Or(p.killReason, reason)
	p.mu.Unlock()
	_ = p.group.Signal(unix.SIGKILL)
}

// follow copies the process's output, adding its bytes to total, and starts its timeout.
func (p *Process) follow(total *atomic.Uint64) {
	var draining sync.WaitGroup
	for pipe, file := range p.stdio.outputs {
		draining.Add(1)
		p.lingering.Add(1)
		go func() {
			pump{
				from: file, to: p.Output.Writer(stream.Pipe(pipe)), total: total, busy: p.group.Busy, filtering: p.hasFilter, cutShort: &p.cutShort,
			}.run(draining.Done, p.lingering.Done)
			if file != p.stdio.terminal { // closing the terminal would send SIGHUP
				<-p.reported
				_ = file.Close()
			}
		}()
	}
	go func() {
		draining.Wait()
		close(p.drained)
	}()
	if limit := p.command.GetTimeout().AsDuration(); limit > 0 {
		p.timeout = awake.AfterFunc(limit, func() { p.kill(coppicev1.ExitReason_EXIT_REASON_TIMED_OUT) })
	}
}

// finish records the exit of the main process, and returns once its output has been copied.
func (p *Process) finish(wait ending) {
	// The timeout does not apply to what the command leaves running, such as a server.
	p.timeout.Stop()
	exit := &coppicev1.Exit{Code: int32(wait.ExitStatus()), Reason: coppicev1.ExitReason_EXIT_REASON_EXITED, Time: timestamppb.Now()}
	if wait.Signaled() {
		exit.Signal = int32(wait.Signal())
		exit.Code, exit.Reason = 128+exit.GetSignal(), coppicev1.ExitReason_EXIT_REASON_SIGNALED
	}
	// A shell may see its child killed and exit with that code before it is killed itself.
	killed := exit.GetCode() == 128+int32(unix.SIGKILL)
	if killed && p.group.KilledForMemory() {
		exit.Reason = coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY
	}
	p.stdio.mainEnded()
	writeback.AfterCommand(wait.used)
	select {
	case <-p.drained:
	case <-time.After(drainWait):
	}
	p.mu.Lock()
	if killed {
		exit.Reason = cmp.Or(p.killReason, exit.GetReason())
	}
	p.exit = exit
	p.mu.Unlock()
	p.lingering.Wait()
	if p.cutShort.Load() {
		// Change a copy, since callers may be reading the original.
		exit = proto.CloneOf(exit)
		exit.OutputContinues = true
		p.mu.Lock()
		p.exit = exit
		p.mu.Unlock()
	}
	p.Output.ReleaseReaders()
}

// release frees the command's resources. It returns false if some of its processes still run.
func (p *Process) release() bool {
	if !p.group.Remove() {
		return false
	}
	_ = p.stdio.terminal.Close()
	return true
}

// truncateCommand reduces the record of a large command to the start of its arguments.
func (p *Process) truncateCommand() {
	const keptArgs, keptRunes = 4, 100
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.command
	p.command = &coppicev1.Command{User: old.GetUser(), Cwd: old.GetCwd(), Stdin: old.GetStdin(), Terminal: old.GetTerminal(), Timeout: old.GetTimeout()}
	for _, arg := range old.GetArgs()[:min(len(old.GetArgs()), keptArgs)] {
		p.command.Args = append(p.command.Args, fmt.Sprintf("%.*s", keptRunes, arg))
	}
	p.command.Args = append(p.command.Args, "...")
}
