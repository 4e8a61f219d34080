package team

import (
	"fmt"

	"github.com/spf13/pflag"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// quotaFlags are the flags of a quota.
type quotaFlags struct {
	flags *pflag.FlagSet
	given coppicev1.Resources
}

func (q *quotaFlags) add(flags *pflag.FlagSet, templates bool) {
	q.flags = flags
	flags.Uint64Var(&q.given.Sessions, "max-sessions", 0, "sessions in any state; here and below, 0 is no limit")
	flags.Uint64Var(&q.given.AwakeSessions, "max-awake", 0, "sessions that are not suspended")
	flags.Uint64Var(&q.given.Cpus, "max-cpus", 0, "processors of those")
	flags.Var((*cliflag.Limit)(&q.given.MemoryBytes), "max-memory", "memory of those, such as 64GiB")
	flags.Var((*cliflag.Limit)(&q.given.DiskBytes), "max-disk", "sizes of all sessions' disks")
	if templates {
		flags.Uint64Var(&q.given.Templates, "max-templates", 0, "templates, cached build steps included")
	}
}

// applyTo returns old with the limits that were given on the command line.
func (q *quotaFlags) applyTo(old *coppicev1.Resources) *coppicev1.Resources {
	return &coppicev1.Resources{
		Sessions:      ifGiven(q.flags, "max-sessions", q.given.GetSessions(), old.GetSessions()),
		AwakeSessions: ifGiven(q.flags, "max-awake", q.given.GetAwakeSessions(), old.GetAwakeSessions()),
		Cpus:          ifGiven(q.flags, "max-cpus", q.given.GetCpus(), old.GetCpus()),
		MemoryBytes:   ifGiven(q.flags, "max-memory", q.given.GetMemoryBytes(), old.GetMemoryBytes()),
		DiskBytes:     ifGiven(q.flags, "max-disk", q.given.GetDiskBytes(), old.GetDiskBytes()),
		Templates:     ifGiven(q.flags, "max-templates", q.given.GetTemplates(), old.GetTemplates()),
	}
}

func ifGiven[Value any](flags *pflag.FlagSet, name string, given, old Value) Value {
	if flags.Changed(name) {
		return given
	}
	return old
}

var usageHeader = []string{"NAME", "SESSIONS", "AWAKE", "CPUS", "MEMORY", "DISK"}

func usageRow(name string, used, quota *coppicev1.Resources) []string {
	return []string{
		name, outOf(used.GetSessions(), quota.GetSessions(), formatCount), outOf(used.GetAwakeSessions(), quota.GetAwakeSessions(), formatCount),
		outOf(used.GetCpus(), quota.GetCpus(), formatCount), outOf(used.GetMemoryBytes(), quota.GetMemoryBytes(), output.Size),
		outOf(used.GetDiskBytes(), quota.GetDiskBytes(), output.Size),
	}
}

func outOf(used, limit uint64, format func(uint64) string) string {
	if limit == 0 {
		return format(used)
	}
	return format(used) + "/" + format(limit)
}

func formatCount(count uint64) string { return fmt.Sprint(count) }
