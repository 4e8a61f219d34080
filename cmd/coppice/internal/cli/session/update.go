package session

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// listEdits is what `update` is asked to add to and remove from a session's lists.
type listEdits struct {
	add             coppicev1.Egress
	labels          cliflag.Pairs
	removeRules     cliflag.HostRules
	removeSecret    []string
	removeLabels    []string
	public, private cliflag.Ports
}

// settingPaths maps each flag that replaces a setting to its path in the update mask.
var settingPaths = map[string]string{
	"policy":       "egress.policy",
	"disk-every":   "snapshot_schedule.disk_interval",
	"full-every":   "snapshot_schedule.full_interval",
	"upload-every": "snapshot_schedule.upload_interval",
	"pause-budget": "snapshot_schedule.pause_budget",
	"undo":         "undo",
	"on-crash":     "on_crash",
	"idle-pause":   "idle_policy.pause_after",
	"idle-suspend": "idle_policy.suspend_after",
	"suspend-at":   "suspend_time",
	"delete-at":    "delete_time",
	"cpus":         "size.cpus",
	"memory":       "size.memory_bytes",
	"disk":         "size.disk_bytes",
}

func updateCommand() *cobra.Command {
	var out output.Format
	e := listEdits{labels: cliflag.Pairs{}}
	request := &coppicev1.UpdateSessionRequest{
		UpdateMask: &fieldmaskpb.FieldMask{}, Size: &coppicev1.Size{},
		SnapshotSchedule: &coppicev1.SnapshotSchedule{}, IdlePolicy: &coppicev1.IdlePolicy{},
	}
	cmd := &cobra.Command{
		Use: "update ID", Short: "Change a session's settings or size", Args: command.Args(1, 1),
		Long: "Add to or take from a session's hosts, secrets, ports and labels, or change its policy (--policy ''\n" +
			"for the built-in one), snapshots, sleep or size. Connections that are now denied close.\n" +
			"Processes survive all but --cpus and --memory.",
	}
	flags := cmd.Flags()
	cliflag.AddEgress(flags, &e.add)
	flags.VarP(e.labels, "label", "l", "set a label (repeatable)")
	flags.Var(&e.removeRules, "remove-allow", "take a rule away; a bare host takes all of that host's (repeatable)")
	flags.StringArrayVar(&e.removeSecret, "remove-secret", nil, "take the secret `NAME` away (repeatable)")
	flags.StringArrayVar(&e.removeLabels, "remove-label", nil, "take the label `KEY` away (repeatable)")
	flags.Var(&e.public, "public-port", "let anybody reach this port through the edge (repeatable)")
	flags.Var(&e.private, "private-port", "take that back (repeatable)")
	addScheduleFlags(flags, request.GetSnapshotSchedule(), &request.Undo)
	addCrashFlag(flags, &request.OnCrash)
	addSleepFlags(flags, request.GetIdlePolicy(), &request.SuspendTime, &request.DeleteTime)
	flags.Var((*cliflag.Size)(&request.Size.DiskBytes), "disk", "grow the disk to this size")
	flags.Uint32Var(&request.Size.Cpus, "cpus", 0, "processors (needs --restart)")
	flags.Var((*cliflag.Size)(&request.Size.MemoryBytes), "memory", "memory (needs --restart)")
	flags.BoolVar(&request.Restart, "restart", false, "let --cpus or --memory boot the session from its disk, which ends its processes")
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
		current, err := command.Call(ctx, "reading "+args[0], c.Sessions.GetSession, &coppicev1.GetSessionRequest{Session: args[0]})
		if err != nil {
			return err
		}
		if err := e.apply(current.GetSession(), request); err != nil {
			return err
		}
		flags.Visit(func(flag *pflag.Flag) {
			if path, ok := settingPaths[flag.Name]; ok {
				request.UpdateMask.Paths = append(request.UpdateMask.Paths, path)
			}
		})
		if len(request.GetUpdateMask().GetPaths()) == 0 {
			return command.UsageError(cmd, errors.New("say what to change"))
		}
		if needsRestart(current.GetSession().GetSize(), request.GetSize()) && !request.GetRestart() {
			return errors.New("other processors or memory need a restart, which keeps the files and ends every process: add --restart")
		}
		response, err := command.Call(ctx, "updating "+args[0], c.Sessions.UpdateSession, request)
		if err != nil {
			return err
		}
		if response.GetProcessesRestarted() {
			WarnRestarted()
		} else if len(e.add.GetSecrets()) > 0 {
			output.Warn("commands that already run do not have the new placeholders; those started from now on do")
		}
		return out.ShowChange(response.GetSession())
	})
	return out.AddFlags(cmd)
}

func needsRestart(from, to *coppicev1.Size) bool {
	mebibytes := func(size *coppicev1.Size) uint64 { return (size.GetMemoryBytes() + units.MiB - 1) / units.MiB }
	return to.GetCpus() != 0 && to.GetCpus() != from.GetCpus() || mebibytes(to) != 0 && mebibytes(to) != mebibytes(from)
}

// apply puts the session's edited lists into the request.
func (e *listEdits) apply(session *coppicev1.Session, request *coppicev1.UpdateSessionRequest) error {
	egress, labels := &coppicev1.Egress{Policy: e.add.GetPolicy()}, map[string]string{}
	var rulesErr, secretsErr error
	egress.Allow, rulesErr = editList(session.GetEgress().GetAllow(), e.add.GetAllow(), e.removeRules, cliflag.FormatRule,
		func(rule *coppicev1.HostRule) string {
			return cliflag.FormatRule(&coppicev1.HostRule{Host: rule.GetHost()})
		})
	egress.Secrets, secretsErr = editList(session.GetEgress().GetSecrets(), e.add.GetSecrets(), e.removeSecret, func(name string) string { return name })
	public := session.GetIngress().GetPublicPorts()
	if session.GetIngress().GetAllPortsPublic() {
		public = slices.Concat(public, e.private)
	}
	ports, portsErr := editList(public, e.public, e.private, func(port uint32) string { return fmt.Sprint("public port ", port) })
	request.Ingress = &coppicev1.Ingress{PublicPorts: ports, AllPortsPublic: session.GetIngress().GetAllPortsPublic() && len(e.private) == 0}
	maps.Copy(labels, session.GetLabels())
	maps.DeleteFunc(labels, func(key, _ string) bool { return slices.Contains(e.removeLabels, key) })
	maps.Copy(labels, e.labels)

	request.Session, request.Egress, request.Labels = session.GetId(), egress, labels
	for path, changed := range map[string]bool{
		"egress.allow":   len(e.add.GetAllow())+len(e.removeRules) > 0,
		"egress.secrets": len(e.add.GetSecrets())+len(e.removeSecret) > 0,
		"ingress":        len(e.public)+len(e.private) > 0,
		"labels":         len(e.labels)+len(e.removeLabels) > 0,
	} {
		if changed {
			request.UpdateMask.Paths = append(request.UpdateMask.Paths, path)
		}
	}
	return errors.Join(rulesErr, secretsErr, portsErr)
}

// editList removes items from a list and adds others. An item to remove is matched by its name
// or by any alias. Removing an item that is not there is an error, so that a typo cannot leave a
// session with access that its owner thinks is gone.
func editList[T any](list, add, remove []T, name func(T) string, aliases ...func(T) string) ([]T, error) {
	revised := slices.Clone(list)
	for _, unwanted := range remove {
		matches := func(item T) bool {
			return slices.ContainsFunc(append(aliases, name), func(called func(T) string) bool { return called(item) == name(unwanted) })
		}
		if !slices.ContainsFunc(list, matches) {
			return nil, fmt.Errorf("the session does not have %q: `coppice inspect` shows what it has", name(unwanted))
		}
		revised = slices.DeleteFunc(revised, matches)
	}
	for _, wanted := range add {
		if !slices.ContainsFunc(revised, func(item T) bool { return name(item) == name(wanted) }) {
			revised = append(revised, wanted)
		}
	}
	return revised, nil
}
