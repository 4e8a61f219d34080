package sessions

import (
	"cmp"
	"math"
	"strings"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	minMemory   = 128 * units.MiB
	maxEnvBytes = 256 * units.KiB
	// maxEnvEntry is Linux's limit on one NAME=value, without its final NUL.
	maxEnvEntry    = 128*units.KiB - 1
	maxInterval    = 24 * time.Hour
	maxIdle        = 365 * 24 * time.Hour
	minPauseBudget = 0.001
)

// CheckDefaults returns an error for configured defaults that would be invalid for a session.
func CheckDefaults(defaults config.Scheduler) error {
	return ApplyDefaults(&coppicev1.Session{}, defaults)
}

// ApplyDefaults fills in what a session's snapshot schedule and idle policy leave out, and validates them.
func ApplyDefaults(session *coppicev1.Session, defaults config.Scheduler) error {
	schedule := cmp.Or(proto.CloneOf(session.GetSnapshotSchedule()), &coppicev1.SnapshotSchedule{})
	idle := cmp.Or(proto.CloneOf(session.GetIdlePolicy()), &coppicev1.IdlePolicy{})
	session.SnapshotSchedule, session.IdlePolicy = schedule, idle

	session.OnCrash = cmp.Or(session.GetOnCrash(), coppicev1.CrashPolicy_CRASH_POLICY_DISK)
	schedule.DiskInterval = cmp.Or(schedule.GetDiskInterval(), durationpb.New(defaults.DefaultSnapshots.DiskInterval))
	schedule.FullInterval = cmp.Or(schedule.GetFullInterval(), durationpb.New(defaults.DefaultSnapshots.FullInterval))
	schedule.UploadInterval = cmp.Or(schedule.GetUploadInterval(), durationpb.New(defaults.DefaultSnapshots.UploadInterval))
	schedule.PauseBudget = cmp.Or(schedule.PauseBudget, &defaults.DefaultSnapshots.PauseBudget)
	idle.PauseAfter = cmp.Or(idle.GetPauseAfter(), durationpb.New(defaults.DefaultIdle.PauseAfter))
	idle.SuspendAfter = cmp.Or(idle.GetSuspendAfter(), durationpb.New(defaults.DefaultIdle.SuspendAfter))

	if budget := schedule.GetPauseBudget(); !(budget >= minPauseBudget && budget <= 1) {
		return status.Errorf(codes.InvalidArgument, "the pause budget is %g%%: it must be from 0.1%% to 100%%", 100*budget)
	}
	return cmp.Or(
		checkPeriod("the time between disk snapshots", schedule.GetDiskInterval(), maxInterval, "a day"),
		checkPeriod("the time between full snapshots", schedule.GetFullInterval(), maxInterval, "a day"),
		checkPeriod("the time between uploads", schedule.GetUploadInterval(), maxInterval, "a day"),
		checkPeriod("the idle time before a pause", idle.GetPauseAfter(), maxIdle, "a year"),
		checkPeriod("the idle time before a suspend", idle.GetSuspendAfter(), maxIdle, "a year"),
	)
}

func checkPeriod(what string, period *durationpb.Duration, limit time.Duration, limitInWords string) error {
	if d := period.AsDuration(); d != 0 && (d < time.Second || d > limit) {
		return status.Errorf(codes.InvalidArgument, "%s is %s: it must be from a second to %s, or zero for never", what, d, limitInWords)
	}
	return nil
}

// CheckDeadline refuses a time in the past, because such a mistake would delete the session at once.
func CheckDeadline(verb string, deadline *timestamppb.Timestamp) error {
	if deadline != nil && (!deadline.IsValid() || deadline.AsTime().Before(time.Now())) {
		return status.Errorf(codes.InvalidArgument, "the time to %s the session, %s, has passed or is not valid", verb, deadline.AsTime().Format(time.RFC3339))
	}
	return nil
}

// DefaultSize is the size of a session from the built-in template, unless it asks for another.
func DefaultSize(defaults config.Scheduler) *coppicev1.Size {
	size := defaults.DefaultSize
	return &coppicev1.Size{Cpus: size.CPUs, MemoryBytes: uint64(size.Memory), DiskBytes: uint64(size.Disk)}
}

// FillSize returns the requested size, rounded up to whole MiB, with its unset parts taken from fallback.
func FillSize(requested, fallback *coppicev1.Size) (*coppicev1.Size, error) {
	size := &coppicev1.Size{
		Cpus:        cmp.Or(requested.GetCpus(), fallback.GetCpus()),
		MemoryBytes: wholeMiB(cmp.Or(requested.GetMemoryBytes(), fallback.GetMemoryBytes())),
		DiskBytes:   wholeMiB(cmp.Or(requested.GetDiskBytes(), fallback.GetDiskBytes())),
	}
	if size.GetMemoryBytes() < minMemory {
		return nil, status.Error(codes.InvalidArgument, "a session needs at least 128MiB of memory")
	}
	return size, nil
}

func wholeMiB(size uint64) uint64 {
	return (min(size, math.MaxInt64) + units.MiB - 1) / units.MiB * units.MiB
}

// checkName refuses a name that looks like an id, or that lookUp finds to be taken.
func checkName(name string, kind ids.Kind, lookUp func() error) error {
	if name == "" {
		return nil
	}
	if kind.Is(name) {
		return status.Errorf(codes.InvalidArgument, "the name %q is shaped like an id: choose another", name)
	}
	switch err := lookUp(); status.Code(err) {
	case codes.OK:
		return status.Errorf(codes.AlreadyExists, "the name %q is taken: choose another, or delete what has it", name)
	case codes.NotFound:
		return nil
	default:
		return err
	}
}

// CheckEnv refuses environment variables that Linux could not pass to a process.
func CheckEnv(env map[string]string) error {
	total := 0
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return status.Errorf(codes.InvalidArgument, "the environment variable %.80q is not valid: a name cannot contain '=', and neither a name nor a value can contain NUL", name)
		}
		size := len(name) + 1 + len(value)
		if total += size; size > maxEnvEntry || total > maxEnvBytes {
			return status.Error(codes.InvalidArgument, "the environment is over 256 KiB, or one variable over 128 KiB: put large values in files")
		}
	}
	return nil
}
