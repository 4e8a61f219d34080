package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// edit is what `update` is asked to add and take away.
type edit struct {
	add          coppicev1.Egress
	labels       pairsFlag
	removeRules  rulesFlag
	removeSecret []string
	removeLabels []string
}

func updateCommand() *cobra.Command {
	var out output
	e := edit{labels: pairsFlag{}}
	command := &cobra.Command{
		Use: "update ID", Short: "Change a session's hosts, secrets, policy or labels at once", Args: arguments(1, 1),
		Long: "Add to or take from a session's hosts, secrets and labels, or change its policy\n" +
			"(--policy '' for the built-in one). No restart is needed, and connections that are now denied close.",
	}
	flags := command.Flags()
	addEgressFlags(flags, &e.add)
	flags.VarP(e.labels, "label", "l", "set a label (repeatable)")
	flags.Var(&e.removeRules, "remove-allow", "take a rule away; a bare host takes all of that host's (repeatable)")
	flags.StringArrayVar(&e.removeSecret, "remove-secret", nil, "take the secret `NAME` away (repeatable)")
	flags.StringArrayVar(&e.removeLabels, "remove-label", nil, "take the label `KEY` away (repeatable)")
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) error {
		current, err := call(ctx, "reading "+args[0], c.Sessions.GetSession, &coppicev1.GetSessionRequest{Session: args[0]})
		if err != nil {
			return err
		}
		request, err := e.request(current.GetSession(), flags.Changed("policy"))
		if err != nil {
			return err
		}
		if len(request.GetUpdateMask().GetPaths()) == 0 {
			return usageError(command, errors.New("say what to change"))
		}
		response, err := call(ctx, "updating "+args[0], c.Sessions.UpdateSession, request)
		if err != nil {
			return err
		}
		if len(e.add.GetSecrets()) > 0 {
			warn("commands that already run do not have the new placeholders; those started from now on do")
		}
		return out.showChange(response.GetSession())
	})
	return out.addFlags(command)
}

func (e *edit) request(session *coppicev1.Session, setPolicy bool) (*coppicev1.UpdateSessionRequest, error) {
	egress, labels := &coppicev1.Egress{Policy: e.add.GetPolicy()}, map[string]string{}
	var rulesErr, secretsErr error
	egress.Allow, rulesErr = revise(session.GetEgress().GetAllow(), e.add.GetAllow(), e.removeRules, formatRule,
		func(rule *coppicev1.HostRule) string { return formatRule(&coppicev1.HostRule{Host: rule.GetHost()}) })
	egress.Secrets, secretsErr = revise(session.GetEgress().GetSecrets(), e.add.GetSecrets(), e.removeSecret, func(name string) string { return name })
	maps.Copy(labels, session.GetLabels())
	maps.DeleteFunc(labels, func(key, _ string) bool { return slices.Contains(e.removeLabels, key) })
	maps.Copy(labels, e.labels)

	mask := &fieldmaskpb.FieldMask{}
	for path, changed := range map[string]bool{
		"egress.allow":   len(e.add.GetAllow())+len(e.removeRules) > 0,
		"egress.secrets": len(e.add.GetSecrets())+len(e.removeSecret) > 0,
		"egress.policy":  setPolicy,
		"labels":         len(e.labels)+len(e.removeLabels) > 0,
	} {
		if changed {
			mask.Paths = append(mask.Paths, path)
		}
	}
	return &coppicev1.UpdateSessionRequest{Session: session.GetId(), UpdateMask: mask, Egress: egress, Labels: labels}, errors.Join(rulesErr, secretsErr)
}

// revise takes items from a list and adds others. An item goes by its name, or by
// any of its aliases. Taking what is not there is an error: a typo must not leave
// a session with access that its owner thinks is gone.
func revise[T any](list, add, remove []T, name func(T) string, aliases ...func(T) string) ([]T, error) {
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
