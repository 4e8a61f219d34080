package session

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func addScheduleFlags(flags *pflag.FlagSet, schedule *coppicev1.SnapshotSchedule, undo *bool) {
	flags.Func("disk-every", "the `span` between disk snapshots, such as 10s, or never", setInterval(&schedule.DiskInterval))
	flags.Func("full-every", "the `span` between full snapshots, such as 1m, or never", setInterval(&schedule.FullInterval))
	flags.Func("upload-every", "the `span` for which work may be on its node alone, such as 5m, or never", setInterval(&schedule.UploadInterval))
	flags.Func("pause-budget", "the `share` of its time that full snapshots may pause the session, such as 2%", setPercentage(&schedule.PauseBudget))
	flags.BoolVar(undo, "undo", false, "snapshot the disk before each command, so that it can be undone")
}

func addSleepFlags(flags *pflag.FlagSet, idle *coppicev1.IdlePolicy, suspendTime, deleteTime **timestamppb.Timestamp) {
	flags.Func("idle-pause", "pause after this `span` of idleness, such as 5m, or never; unlike the default, this freezes timers", setInterval(&idle.PauseAfter))
	flags.Func("idle-suspend", "suspend after this `span` of idleness, such as 2d, or never; unlike the default, this freezes timers", setInterval(&idle.SuspendAfter))
	flags.Func("suspend-at", "suspend at this `time`, such as 'in 2h' or 18:00, or never", setDeadline(suspendTime))
	flags.Func("delete-at", "delete at this `time`, such as 'in 7d' or 2030-01-31, or never", setDeadline(deleteTime))
}

func meansNever(text string) bool {
	zero, err := time.ParseDuration(text)
	return text == "never" || text == "off" || err == nil && zero == 0
}

// setInterval stores "never" as zero, because an unset field selects the default.
func setInterval(field **durationpb.Duration) func(string) error {
	return func(text string) error {
		span, ok := cliflag.ParseDuration(text)
		if !ok && !meansNever(text) {
			return errors.New("write a span such as 30s, 1h30m or 2d, or never")
		}
		*field = durationpb.New(span)
		return nil
	}
}

// setPercentage requires the % sign, because a bare 1 could mean 1% or 100%.
func setPercentage(field **float64) func(string) error {
	return func(text string) error {
		digits, ok := strings.CutSuffix(text, "%")
		percent, err := strconv.ParseFloat(digits, 64)
		if inRange := percent >= 0.1 && percent <= 100; !ok || err != nil || !inRange {
			return errors.New("write a percentage from 0.1% to 100%")
		}
		*field = new(percent / 100)
		return nil
	}
}

func setDeadline(field **timestamppb.Timestamp) func(string) error {
	return func(text string) error {
		now := time.Now()
		switch when, ok := cliflag.ParseTime(text, now, false); {
		case meansNever(text):
			*field = nil
		case !ok:
			return errors.New("write a time such as 'in 2h', 18:00, '2030-01-31 18:00' or 2030-01-31T18:00:00Z, or never")
		case !when.First.After(now):
			return fmt.Errorf("%s has passed", when.First.Format(time.RFC3339))
		default:
			*field = timestamppb.New(when.First)
		}
		return nil
	}
}

func addCrashFlag(flags *pflag.FlagSet, policy *coppicev1.CrashPolicy) {
	flags.Func("on-crash", "`what` a crash keeps: disk (the default) keeps every file, and checkpoint keeps processes and takes files back", func(text string) error {
		for _, known := range []coppicev1.CrashPolicy{coppicev1.CrashPolicy_CRASH_POLICY_DISK, coppicev1.CrashPolicy_CRASH_POLICY_CHECKPOINT} {
			if text == output.Word(known) {
				*policy = known
				return nil
			}
		}
		return errors.New("write disk or checkpoint")
	})
}
