// Package policy holds the commands for Rego policies and the organisation's ceiling.
package policy

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Command returns `policy`.
func Command() *cobra.Command {
	cmd := command.Parent("policy", "Manage the Rego policies that decide what sessions may do",
		setCommand(), testCommand(), lsCommand(), showCommand(), rmCommand(), ceilingCommand())
	cmd.Long = cmd.Short + ". Wherever a policy is named,\n" +
		"so can be those that come with Coppice: @package-registries, @read-only and @ask-before-write."
	return cmd
}

func setCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "set NAME FILE.rego", Short: "Compile a policy and keep it; sessions that use it follow at once", Args: command.Args(2, 2),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			source, err := input.ReadText(args[1])
			if err != nil {
				return err
			}
			response, err := command.Call(ctx, "setting "+args[0], c.Policies.SetPolicy, &coppicev1.SetPolicyRequest{Name: args[0], Source: string(source)})
			if err != nil {
				return err
			}
			return out.ShowChange(response.GetPolicy())
		}),
	})
}

func testCommand() *cobra.Command {
	var out output.Format
	var inputPath string
	var ceiling bool
	cmd := &cobra.Command{
		Use: "test [NAME | FILE.rego]", Short: "Show what a policy decides for an input; exits 1 unless it allows", Args: command.Args(0, 1),
		Long: "Show what a policy decides for an input in JSON. Without an argument it is the built-in policy.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request, err := policyTestRequest(strings.Join(args, ""), inputPath)
			if err != nil {
				return err
			}
			request.Ceiling = ceiling
			response, err := command.Call(ctx, "testing the policy", c.Policies.TestPolicy, request)
			if err != nil {
				return err
			}
			decision := response.GetDecision()
			if out.JSON {
				err = out.ShowChange(decision)
			} else {
				err = output.PrintTable([][]string{{"verdict", output.Word(decision.GetVerdict())}, {"rule", decision.GetRule()}, {"reason", decision.GetReason()}})
			}
			if err == nil && decision.GetVerdict() != coppicev1.Verdict_VERDICT_ALLOW {
				return command.ExitFailed
			}
			return err
		}),
	}
	cmd.Flags().StringVar(&inputPath, "input", "-", "the `file` with the input, or - for standard input")
	cmd.Flags().BoolVar(&ceiling, "ceiling", false, "try it as the organisation's ceiling; without an argument, try the one that is set")
	return out.AddFlags(cmd)
}

func isPolicyFile(argument string) bool {
	return strings.HasSuffix(strings.ToLower(argument), ".rego") || strings.Contains(filepath.ToSlash(argument), "/")
}

func policyTestRequest(policy, inputPath string) (*coppicev1.TestPolicyRequest, error) {
	request := &coppicev1.TestPolicyRequest{Input: &structpb.Struct{}}
	if isPolicyFile(policy) {
		source, err := input.ReadText(policy)
		if err != nil {
			return nil, err
		}
		request.Policy = &coppicev1.TestPolicyRequest_Source{Source: string(source)}
	} else if policy != "" {
		request.Policy = &coppicev1.TestPolicyRequest_Name{Name: policy}
	}
	input, err := input.ReadText(inputPath)
	if err != nil {
		return nil, err
	}
	if err := protojson.Unmarshal(input, request.GetInput()); err != nil {
		return nil, fmt.Errorf("the input must be a JSON object: %w", err)
	}
	return request, nil
}

func lsCommand() *cobra.Command {
	var out output.Format
	return out.AddListFlags(&cobra.Command{
		Use: "ls", Short: "List policies", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return output.ShowNamed(out, c.ListPolicies(ctx, nil), []string{"NAME", "UPDATED"},
				func(p *coppicev1.Policy) []string { return []string{p.GetName(), output.Time(p.GetUpdateTime())} })
		}),
	})
}

func showCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "show NAME", Short: "Print a policy's Rego", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := command.Call(ctx, "reading "+args[0], c.Policies.GetPolicy, &coppicev1.GetPolicyRequest{Name: args[0]})
			if err != nil {
				return err
			}
			if out.JSON {
				return out.ShowChange(response.GetPolicy())
			}
			_, err = os.Stdout.WriteString(response.GetPolicy().GetSource())
			return err
		}),
	})
}

func rmCommand() *cobra.Command {
	return command.Remove("rm NAME...", "Delete policies; sessions that use one are then denied egress, commands and changes of files", func(ctx context.Context, c *client.Client, name string) error {
		_, err := command.Call(ctx, "deleting "+name, c.Policies.DeletePolicy, &coppicev1.DeletePolicyRequest{Name: name})
		return err
	})
}
