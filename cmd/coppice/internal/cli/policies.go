package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/textfile"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxTextFile is above any policy or input that the API takes.
const maxTextFile = 1 << 20

func policyCommand() *cobra.Command {
	command := parentCommand("policy", "Manage the Rego policies that decide what sessions may do",
		policySetCommand(), policyTestCommand(), policyLsCommand(), policyShowCommand(), policyRmCommand(), ceilingCommand())
	command.Long = command.Short + ". Wherever a policy is named,\n" +
		"so can be those that come with Coppice: @package-registries, @read-only and @ask-before-write."
	return command
}

func policySetCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "set NAME FILE.rego", Short: "Compile a policy and keep it; sessions that use it follow at once", Args: arguments(2, 2),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			source, err := readText(args[1])
			if err != nil {
				return err
			}
			response, err := call(ctx, "setting "+args[0], c.Policies.SetPolicy, &coppicev1.SetPolicyRequest{Name: args[0], Source: string(source)})
			if err != nil {
				return err
			}
			return out.showChange(response.GetPolicy())
		}),
	})
}

func policyTestCommand() *cobra.Command {
	var out output
	var inputPath string
	var ceiling bool
	command := &cobra.Command{
		Use: "test [NAME | FILE.rego]", Short: "Show what a policy decides for an input; exits 1 unless it allows", Args: arguments(0, 1),
		Long: "Show what a policy decides for an input in JSON. Without an argument it is the built-in policy.",
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request, err := policyTestRequest(strings.Join(args, ""), inputPath)
			if err != nil {
				return err
			}
			request.Ceiling = ceiling
			response, err := call(ctx, "testing the policy", c.Policies.TestPolicy, request)
			if err != nil {
				return err
			}
			decision := response.GetDecision()
			if out.json {
				err = out.showChange(decision)
			} else {
				err = printTable([][]string{{"verdict", word(decision.GetVerdict())}, {"rule", decision.GetRule()}, {"reason", decision.GetReason()}})
			}
			if err == nil && decision.GetVerdict() != coppicev1.Verdict_VERDICT_ALLOW {
				return exitCode(exitFailed)
			}
			return err
		}),
	}
	command.Flags().StringVar(&inputPath, "input", "-", "the `file` with the input, or - for standard input")
	command.Flags().BoolVar(&ceiling, "ceiling", false, "try it as the organisation's ceiling; without an argument, try the one that is set")
	return out.addFlags(command)
}

func isPolicyFile(argument string) bool {
	return strings.HasSuffix(strings.ToLower(argument), ".rego") || strings.Contains(argument, "/")
}

func policyTestRequest(policy, inputPath string) (*coppicev1.TestPolicyRequest, error) {
	request := &coppicev1.TestPolicyRequest{Input: &structpb.Struct{}}
	if isPolicyFile(policy) {
		source, err := readText(policy)
		if err != nil {
			return nil, err
		}
		request.Policy = &coppicev1.TestPolicyRequest_Source{Source: string(source)}
	} else if policy != "" {
		request.Policy = &coppicev1.TestPolicyRequest_Name{Name: policy}
	}
	input, err := readText(inputPath)
	if err != nil {
		return nil, err
	}
	if err := protojson.Unmarshal(input, request.GetInput()); err != nil {
		return nil, fmt.Errorf("the input must be a JSON object: %w", err)
	}
	return request, nil
}

func policyLsCommand() *cobra.Command {
	var out output
	return out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List policies", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showNamed(out, c.ListPolicies(ctx, nil), []string{"NAME", "UPDATED"},
				func(p *coppicev1.Policy) []string { return []string{p.GetName(), formatTime(p.GetUpdateTime())} })
		}),
	})
}

func policyShowCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "show NAME", Short: "Print a policy's Rego", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := call(ctx, "reading "+args[0], c.Policies.GetPolicy, &coppicev1.GetPolicyRequest{Name: args[0]})
			if err != nil {
				return err
			}
			if out.json {
				return out.showChange(response.GetPolicy())
			}
			_, err = os.Stdout.WriteString(response.GetPolicy().GetSource())
			return err
		}),
	})
}

func policyRmCommand() *cobra.Command {
	return removeCommand("rm NAME...", "Delete policies; sessions that use one are then denied egress, commands and changes of files", func(ctx context.Context, c *client.Client, name string) error {
		_, err := call(ctx, "deleting "+name, c.Policies.DeletePolicy, &coppicev1.DeletePolicyRequest{Name: name})
		return err
	})
}

// readText reads a file, or for - standard input, into UTF-8.
func readText(path string) (text []byte, err error) {
	file := os.Stdin
	if path != "-" {
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	if text, err = io.ReadAll(io.LimitReader(file, maxTextFile+1)); err != nil {
		return nil, err
	}
	if len(text) > maxTextFile {
		return nil, fmt.Errorf("%s is over 1 MiB", file.Name())
	}
	if text = textfile.Decode(text); !utf8.Valid(text) {
		return nil, fmt.Errorf("%s is not UTF-8: save it in that encoding", file.Name())
	}
	return text, nil
}
