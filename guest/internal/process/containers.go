package process

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/cgroup"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// killLargestContainer kills Docker's largest container if it has more than the given memory, and
// reports whether it did. Containers belong to no command.
func (t *Table) killLargestContainer(moreThan uint64) bool {
	var largest *cgroup.Group
	for _, group := range cgroup.ContainerGroups() {
		if bytes := group.Memory(); bytes > moreThan && !group.Empty() {
			largest, moreThan = &group, bytes
		}
	}
	if largest == nil || largest.Signal(unix.SIGKILL) != nil {
		return false
	}
	t.kills.record(&guestv1.OutOfMemoryKill{ProcessId: "docker", CommandLine: "container " + largest.Name(), Background: true})
	waitEmpty(*largest)
	return true
}

// waitEmpty waits for a killed group's memory to be freed. Checking again too soon would kill another
// for the same memory.
func waitEmpty(group cgroup.Group) {
	for start := time.Now(); time.Since(start) < killWait && !group.Empty(); {
		time.Sleep(5 * time.Millisecond)
	}
}
