package lifecycle

import (
	"cmp"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	maxInterval    = 24 * time.Hour
	maxIdle        = 365 * 24 * time.Hour
	minPauseBudget = 0.001
)

// CheckDefaults refuses defaults that no session could be given.
func CheckDefaults(defaults config.Scheduler) error { return settle(&coppicev1.Session{}, defaults) }

// settle fills in what a session's schedule and idle policy leave out, and checks them.
func settle(session *coppicev1.Session, defaults config.Scheduler) error {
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

func checkPeriod(what string, period *durationpb.Duration, most time.Duration, mostInWords string) error {
	if d := period.AsDuration(); d != 0 && (d < time.Second || d > most) {
		return status.Errorf(codes.InvalidArgument, "%s is %s: it must be from a second to %s, or zero for never", what, d, mostInWords)
	}
	return nil
}

// checkDeadline refuses a time that has passed: a slip there would delete at once.
func checkDeadline(verb string, deadline *timestamppb.Timestamp) error {
	if deadline != nil && (!deadline.IsValid() || deadline.AsTime().Before(time.Now())) {
		return status.Errorf(codes.InvalidArgument, "the time to %s the session, %s, has passed or is not valid", verb, deadline.AsTime().Format(time.RFC3339))
	}
	return nil
}
