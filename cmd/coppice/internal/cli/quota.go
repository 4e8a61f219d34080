package cli

import (
	"fmt"

	"github.com/spf13/pflag"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// mostFlag is a size, or zero for no limit.
type mostFlag struct{ *sizeFlag }

func (m mostFlag) Set(text string) error {
	if *m.sizeFlag = 0; text == "0" {
		return nil
	}
	return m.sizeFlag.Set(text)
}

// quotaFlags are a quota's, of which those that were not given change nothing.
type quotaFlags struct {
	flags *pflag.FlagSet
	given coppicev1.Resources
}

func (q *quotaFlags) add(flags *pflag.FlagSet, templates bool) {
	q.flags = flags
	flags.Uint64Var(&q.given.Sessions, "max-sessions", 0, "sessions in any state; here and below, 0 is no limit")
	flags.Uint64Var(&q.given.AwakeSessions, "max-awake", 0, "sessions that are not suspended")
	flags.Uint64Var(&q.given.Cpus, "max-cpus", 0, "processors of those")
	flags.Var(mostFlag{(*sizeFlag)(&q.given.MemoryBytes)}, "max-memory", "memory of those, such as 64GiB")
	flags.Var(mostFlag{(*sizeFlag)(&q.given.DiskBytes)}, "max-disk", "sizes of all sessions' disks")
	if templates {
		flags.Uint64Var(&q.given.Templates, "max-templates", 0, "templates, cached build steps included")
	}
}

func (q *quotaFlags) over(old *coppicev1.Resources) *coppicev1.Resources {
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
		outOf(used.GetCpus(), quota.GetCpus(), formatCount), outOf(used.GetMemoryBytes(), quota.GetMemoryBytes(), formatSize),
		outOf(used.GetDiskBytes(), quota.GetDiskBytes(), formatSize),
	}
}

func outOf(used, most uint64, format func(uint64) string) string {
	if most == 0 {
		return format(used)
	}
	return format(used) + "/" + format(most)
}

func formatCount(count uint64) string { return fmt.Sprint(count) }
