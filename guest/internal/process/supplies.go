package process

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/cgroup"
	"github.com/coppice/coppice/guest/internal/fault"
)

// Under gVisor a system call takes tens of microseconds. So the daemon makes those that do not
// depend on the command while no caller waits for it.
const (
	// reportTime lets a command's exit reach its caller before the daemon tidies up.
	reportTime = 2 * time.Millisecond
	// startTime lets a longer command get under way first.
	startTime = 30 * time.Millisecond
)

// supplies are a control group and output pipes that no command has used.
type supplies struct {
	group   cgroup.Group
	groupFD int
	outputs []pipe
}

// makeSupplies makes pipes for the user of the last command, who most likely runs the next.
func (t *Table) makeSupplies() (_ *supplies, err error) {
	s := &supplies{}
	if s.group, s.groupFD, err = t.groups.New(t.kernelKills); err != nil {
		return nil, fault.Wrap(err, "make the command's control group")
	}
	for range 2 {
		output, err := openPipe(false)
		if err == nil {
			s.outputs = append(s.outputs, output)
			err = s.outputs[len(s.outputs)-1].giveTo(t.lastOwner)
		}
		if err != nil {
			s.close()
			s.group.Remove()
			return nil, fault.Wrap(err, "open the command's output")
		}
	}
	return s, nil
}

// restock makes the next command's supplies. If that fails, the command tries again and reports it.
func (t *Table) restock() {
	t.starting.Lock()
	defer t.starting.Unlock()
	if t.spare == nil {
		t.spare, _ = t.makeSupplies()
	}
}

// close closes the descriptors that no command has taken.
func (s *supplies) close() {
	_ = unix.Close(s.groupFD)
	for _, output := range s.outputs {
		_ = errors.Join(output.ours.Close(), unix.Close(output.theirs))
	}
}
