package session

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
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
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "inspect ID", Short: "Show a session, without waking it", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := command.Call(ctx, "reading "+args[0], c.Sessions.GetSession, &coppicev1.GetSessionRequest{Session: args[0], Live: true})
			if err != nil {
				return err
			}
			return out.ShowTable(response.GetSession(), sessionRows(response.GetSession()))
		}),
	})
}

func sessionRows(s *coppicev1.Session) [][]string {
	return [][]string{
		{"id", s.GetId()},
		{"name", s.GetName()},
		{"state", output.Word(s.GetState())},
		{"state reason", s.GetStateReason()},
		{"activity", describeActivity(s.GetActivity())},
		{"template", s.GetTemplate()},
		{"cpus", fmt.Sprint(s.GetSize().GetCpus())},
		{"memory", output.Size(s.GetSize().GetMemoryBytes())},
		{"disk", output.Size(s.GetSize().GetDiskBytes())},
		{"env", output.Pairs(s.GetEnv())},
		{"labels", output.Pairs(s.GetLabels())},
		{"allow", new(cliflag.HostRules(s.GetEgress().GetAllow())).String()},
		{"secrets", strings.Join(s.GetEgress().GetSecrets(), ", ")},
		{"policy", s.GetEgress().GetPolicy()},
		{"public ports", map[bool]string{true: "all", false: new(cliflag.Ports(s.GetIngress().GetPublicPorts())).String()}[s.GetIngress().GetAllPortsPublic()]},
		{"project", s.GetProject()},
		{"for user", s.GetUser()},
		{"disk snapshots", describeInterval("every", s.GetSnapshotSchedule().GetDiskInterval())},
		{"full snapshots", describeFullSnapshots(s.GetSnapshotSchedule(), s.GetActivity())},
		{"uploads", describeInterval("every", s.GetSnapshotSchedule().GetUploadInterval())},
		{"pause budget", fmt.Sprintf("%.4g%%", 100*s.GetSnapshotSchedule().GetPauseBudget())},
		{"snapshot problem", s.GetSnapshotProblem()},
		{"undo", map[bool]string{true: "on", false: "off"}[s.GetUndo()]},
		{"on crash", cmp.Or(output.Word(s.GetOnCrash()), output.Word(coppicev1.CrashPolicy_CRASH_POLICY_DISK))},
		{"idle pause", describeIdleTime(s.GetIdlePolicy().GetPauseAfter(), s.GetIdlePolicy().GetPauseChosen())},
		{"idle suspend", describeIdleTime(s.GetIdlePolicy().GetSuspendAfter(), s.GetIdlePolicy().GetSuspendChosen())},
		{"suspend at", output.Deadline(s.GetSuspendTime())},
		{"delete at", output.Deadline(s.GetDeleteTime())},
		{"node", s.GetNode()},
		{"isolation", s.GetIsolation()},
		{"runtime", s.GetRuntimeDigest()},
		{"generation", fmt.Sprint(s.GetGeneration())},
		{"epoch", fmt.Sprint(s.GetEpoch())},
		{"parent session", s.GetParentSessionId()},
		{"parent snapshot", s.GetParentSnapshotId()},
		{"head snapshot", s.GetHeadSnapshotId()},
		{"stored snapshot", s.GetStoredSnapshotId()},
		{"created", output.Time(s.GetCreateTime())},
		{"updated", output.Time(s.GetUpdateTime())},
	}
}

func describeActivity(activity *coppicev1.Activity) string {
	if activity == nil {
		return ""
	}
	var reasons []string
	for _, reason := range activity.GetAwakeReasons() {
		reasons = append(reasons, cmp.Or(awakeReasons[reason], output.Word(reason)))
	}
	if process := activity.GetWaitingProcess(); process != "" && len(reasons) > 0 {
		reasons[len(reasons)-1] += " (" + process + ")"
	}
	if len(reasons) > 0 {
		return "kept awake by " + strings.Join(reasons, " and ")
	}
	return "idle for " + output.Duration(activity.GetIdleFor().AsDuration().Truncate(time.Second))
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
	return preposition + " " + output.Duration(interval.AsDuration())
}

func describeFullSnapshots(schedule *coppicev1.SnapshotSchedule, activity *coppicev1.Activity) string {
	text := describeInterval("every", schedule.GetFullInterval())
	if wanted, actual := schedule.GetFullInterval().AsDuration(), activity.GetFullInterval().AsDuration(); wanted > 0 && actual > wanted {
		text = fmt.Sprintf("every %s rather than %s, to stay within the pause budget", output.Duration(actual), text)
	}
	if pause := activity.GetLastPause(); pause != nil {
		text += "; the last paused it for " + output.Duration(pause.AsDuration())
	}
	return text
}
