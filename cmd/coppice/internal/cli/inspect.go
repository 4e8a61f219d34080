package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var awakeReasons = map[coppicev1.AwakeReason]string{
	coppicev1.AwakeReason_AWAKE_REASON_CPU:        "CPU work",
	coppicev1.AwakeReason_AWAKE_REASON_CLIENT:     "an attached client",
	coppicev1.AwakeReason_AWAKE_REASON_REQUEST:    "a network request in flight",
	coppicev1.AwakeReason_AWAKE_REASON_DISK:       "disk writes",
	coppicev1.AwakeReason_AWAKE_REASON_TRAFFIC:    "output or TCP traffic",
	coppicev1.AwakeReason_AWAKE_REASON_TIMER:      "a timer",
	coppicev1.AwakeReason_AWAKE_REASON_CONNECTION: "an open connection",
	coppicev1.AwakeReason_AWAKE_REASON_PROCESS:    "a process that may be working",
}

func inspectCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "inspect ID", Short: "Show a session, without waking it", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := call(ctx, "reading "+args[0], c.Sessions.GetSession, &coppicev1.GetSessionRequest{Session: args[0], Live: true})
			if err != nil {
				return err
			}
			return out.showTable(response.GetSession(), sessionRows(response.GetSession()))
		}),
	})
}

func sessionRows(s *coppicev1.Session) [][]string {
	return [][]string{
		{"id", s.GetId()},
		{"name", s.GetName()},
		{"state", word(s.GetState())},
		{"state reason", s.GetStateReason()},
		{"activity", describeActivity(s.GetActivity())},
		{"template", s.GetTemplate()},
		{"cpus", fmt.Sprint(s.GetSize().GetCpus())},
		{"memory", formatSize(s.GetSize().GetMemoryBytes())},
		{"disk", formatSize(s.GetSize().GetDiskBytes())},
		{"env", formatPairs(s.GetEnv())},
		{"labels", formatPairs(s.GetLabels())},
		{"allow", new(rulesFlag(s.GetEgress().GetAllow())).String()},
		{"secrets", strings.Join(s.GetEgress().GetSecrets(), ", ")},
		{"policy", s.GetEgress().GetPolicy()},
		{"public ports", map[bool]string{true: "all", false: new(portsFlag(s.GetIngress().GetPublicPorts())).String()}[s.GetIngress().GetAllPortsPublic()]},
		{"project", s.GetProject()},
		{"for user", s.GetUser()},
		{"disk snapshots", describeInterval("every", s.GetSnapshotSchedule().GetDiskInterval())},
		{"full snapshots", describeFullSnapshots(s.GetSnapshotSchedule(), s.GetActivity())},
		{"uploads", describeInterval("every", s.GetSnapshotSchedule().GetUploadInterval())},
		{"pause budget", fmt.Sprintf("%.4g%%", 100*s.GetSnapshotSchedule().GetPauseBudget())},
		{"snapshot problem", s.GetSnapshotProblem()},
		{"undo", map[bool]string{true: "on", false: "off"}[s.GetUndo()]},
		{"on crash", cmp.Or(word(s.GetOnCrash()), word(coppicev1.CrashPolicy_CRASH_POLICY_DISK))},
		{"idle pause", describeIdleTime(s.GetIdlePolicy().GetPauseAfter(), s.GetIdlePolicy().GetPauseChosen())},
		{"idle suspend", describeIdleTime(s.GetIdlePolicy().GetSuspendAfter(), s.GetIdlePolicy().GetSuspendChosen())},
		{"suspend at", describeDeadline(s.GetSuspendTime())},
		{"delete at", describeDeadline(s.GetDeleteTime())},
		{"node", s.GetNode()},
		{"isolation", s.GetIsolation()},
		{"runtime", s.GetRuntimeDigest()},
		{"generation", fmt.Sprint(s.GetGeneration())},
		{"epoch", fmt.Sprint(s.GetEpoch())},
		{"parent session", s.GetParentSessionId()},
		{"parent snapshot", s.GetParentSnapshotId()},
		{"head snapshot", s.GetHeadSnapshotId()},
		{"stored snapshot", s.GetStoredSnapshotId()},
		{"created", formatTime(s.GetCreateTime())},
		{"updated", formatTime(s.GetUpdateTime())},
	}
}

func describeActivity(activity *coppicev1.Activity) string {
	if activity == nil {
		return ""
	}
	var reasons []string
	for _, reason := range activity.GetAwakeReasons() {
		reasons = append(reasons, cmp.Or(awakeReasons[reason], word(reason)))
	}
	if process := activity.GetWaitingProcess(); process != "" && len(reasons) > 0 {
		reasons[len(reasons)-1] += " (" + process + ")"
	}
	if len(reasons) > 0 {
		return "kept awake by " + strings.Join(reasons, " and ")
	}
	return "idle for " + formatSpan(activity.GetIdleFor().AsDuration().Truncate(time.Second))
}

func describeIdleTime(after *durationpb.Duration, chosen bool) string {
	if chosen || after.AsDuration() == 0 {
		return describeInterval("after", after)
	}
	return describeInterval("after", after) + " (default: waits for pending work)"
}

func describeInterval(preposition string, interval *durationpb.Duration) string {
	if interval.AsDuration() == 0 {
		return "never"
	}
	return preposition + " " + formatSpan(interval.AsDuration())
}

func describeFullSnapshots(schedule *coppicev1.SnapshotSchedule, activity *coppicev1.Activity) string {
	text := describeInterval("every", schedule.GetFullInterval())
	if wanted, actual := schedule.GetFullInterval().AsDuration(), activity.GetFullInterval().AsDuration(); wanted > 0 && actual > wanted {
		text = fmt.Sprintf("every %s rather than %s, to stay within the pause budget", formatSpan(actual), text)
	}
	if pause := activity.GetLastPause(); pause != nil {
		text += "; the last paused it for " + formatSpan(pause.AsDuration())
	}
	return text
}

func describeDeadline(deadline *timestamppb.Timestamp) string {
	if deadline == nil {
		return "never"
	}
	return fmt.Sprintf("%s (in %s)", formatTime(deadline), formatSpan(max(0, time.Until(deadline.AsTime())).Round(time.Second)))
}
