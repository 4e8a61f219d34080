package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/textfile"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxValue is the API's limit on a secret's value.
const maxValue = 16 << 10

func secretCommand() *cobra.Command {
	return parentCommand("secret", "Keep secrets that sessions use and never see",
		secretSetCommand(), secretConnectCommand(), secretLsCommand(), secretRmCommand())
}

func secretSetCommand() *cobra.Command {
	var out output
	var totp bool
	command := &cobra.Command{
		Use: "set NAME", Short: "Make or replace a secret, whose value comes on standard input",
		Example: "  coppice secret set API_TOKEN --host api.example.com < token.txt\n  coppice create --secret API_TOKEN",
		Args: func(command *cobra.Command, args []string) error {
			// The usual message would repeat what may be the value.
			if len(args) != 1 || strings.Contains(args[0], "=") {
				return usageError(command, errors.New("give a name alone: the value comes on standard input"))
			}
			return nil
		},
	}
	described := addSecretFlags(command)
	command.Flags().BoolVar(&totp, "totp", false, "the value is the seed of one-time codes, and the present code is sent")
	command.RunE = connected(func(ctx context.Context, c *client.Client, args []string) error {
		secret, err := described.secret(args[0])
		if err != nil {
			return err
		}
		if totp {
			secret.Kind = coppicev1.SecretKind_SECRET_KIND_TOTP
		}
		value, err := readValue(ctx, "Value of "+args[0])
		if err != nil {
			return err
		}
		response, err := call(ctx, "setting "+args[0], c.Secrets.SetSecret, &coppicev1.SetSecretRequest{Secret: secret, Value: value})
		if err != nil {
			return err
		}
		return out.showChange(response.GetSecret())
	})
	return out.addFlags(command)
}

// readValue reads standard input, less what an editor or `echo` puts around text.
func readValue(ctx context.Context, prompt string) (value []byte, err error) {
	if term.IsTerminal(int(os.Stdin.Fd())) {
		value, err = readUnseen(ctx, prompt)
	} else {
		value, err = io.ReadAll(io.LimitReader(os.Stdin, 4*maxValue)) // UTF-16 takes twice the room.
	}
	value = bytes.Trim(textfile.Decode(value), "\r\n")
	switch {
	case err != nil:
		return nil, err
	case len(value) == 0:
		return nil, errors.New("standard input held no value: pipe one in, or type it")
	case len(value) > maxValue:
		return nil, fmt.Errorf("a secret's value has at most %s", formatSize(maxValue))
	}
	return value, nil
}

// readUnseen reads a line without echo, which an interrupt must not leave off.
func readUnseen(ctx context.Context, prompt string) ([]byte, error) {
	stdin := int(os.Stdin.Fd())
	before, err := term.GetState(stdin)
	if err != nil {
		return nil, err
	}
	ctx, stop := interruptible(ctx)
	defer stop()
	fmt.Fprintf(os.Stderr, "%s: ", escape(prompt, ""))
	defer fmt.Fprintln(os.Stderr)

	var line []byte
	done := make(chan error, 1)
	go func() {
		var err error
		line, err = term.ReadPassword(stdin)
		done <- err
	}()
	select {
	case err := <-done:
		return line, err
	case <-ctx.Done():
		return nil, cmp.Or(term.Restore(stdin, before), context.Cause(ctx))
	}
}

func secretLsCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "ls", Short: "List secrets, without their values", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			secrets, err := client.Collect(c.ListSecrets(ctx, nil))
			if err != nil {
				return err
			}
			list, rows := []any{}, [][]string{{"NAME", "SCOPE", "KIND", "HOSTS", "RATE", "EXPIRES", "UPDATED", "PROBLEM"}}
			for _, s := range secrets {
				list = append(list, plain(s.ProtoReflect()))
				rows = append(rows, []string{s.GetName(), formatScope(s.GetScope()), word(s.GetKind()), formatHosts(s.GetBindings()),
					formatRate(s.GetRateLimit()), formatTime(s.GetExpireTime()), formatTime(s.GetUpdateTime()), s.GetProblem()})
			}
			if out.json {
				return printJSON(list, jsonIndent)
			}
			return printTable(rows)
		}),
	})
}

func formatHosts(bindings []*coppicev1.Binding) string {
	var hosts []string
	for _, b := range bindings {
		hosts = append(hosts, strings.TrimSuffix(fmt.Sprint(b.GetHost(), ":", b.GetPort()), ":443"))
	}
	slices.Sort(hosts)
	return strings.Join(slices.Compact(hosts), ",")
}

func secretRmCommand() *cobra.Command {
	var scope scopeFlag
	command := removeCommand("rm NAME...", "Revoke secrets, in running sessions too", func(ctx context.Context, c *client.Client, name string) error {
		_, err := call(ctx, "revoking "+name, c.Secrets.DeleteSecret, &coppicev1.DeleteSecretRequest{Name: name, Scope: scope.scope})
		return err
	})
	command.Flags().Var(&scope, "scope", "the scope that they were set in: "+scopeForms)
	return command
}
