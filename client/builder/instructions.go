package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

// dockerStage is a Stage with the state that only a Dockerfile build needs.
type dockerStage struct {
	*Stage
	build  *dockerBuild
	number int
	// args are the ARGs that no later ENV has replaced.
	args variables
	// hasCmd says that the stage has a CMD of its own, which an ENTRYPOINT keeps.
	hasCmd bool
}

// proxyArgs are the build arguments that a RUN gets without an ARG.
var proxyArgs = []string{"HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"}

// check refuses what an instruction asks for that no build can do.
func check(command instructions.Command) error {
	switch c := command.(type) {
	case *instructions.OnbuildCommand:
		_, err := parseTrigger(c.Expression)
		return err
	case *instructions.RunCommand:
		if slices.Contains(c.FlagsUsed, "device") {
			return errors.New("RUN --device is not supported: a sandbox has no devices of the host")
		} else if len(instructions.GetMounts(c)) > maxMounts {
			return fmt.Errorf("a RUN may have %d mounts", maxMounts)
		}
	}
	return checkSources(command)
}

func (s *dockerStage) variables() variables {
	all := s.StepEnv()
	maps.Copy(all, s.args)
	return all
}

// expand substitutes variables into an instruction's words and here-documents.
func (s *dockerStage) expand(command instructions.Command) error {
	known := s.variables()
	with := func(lexer *shell.Lex) instructions.SingleWordExpander {
		return func(word string) (expanded string, err error) {
			expanded, _, err = lexer.ProcessWord(word, known)
			return expanded, err
		}
	}
	if words, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		if err := words.Expand(with(s.build.lexer)); err != nil {
			return err
		}
	}
	if documents, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok {
		lexer := shell.NewLex('\\')
		lexer.SkipProcessQuotes = true
		return documents.ExpandRaw(with(lexer))
	}
	return nil
}

func (s *dockerStage) do(ctx context.Context, command instructions.Command) error {
	if arg, ok := command.(*instructions.ArgCommand); ok {
		return s.build.declare(arg, s.args, s.variables())
	}
	// A variable may have held what is not supported.
	if err := cmp.Or(s.expand(command), check(command)); err != nil {
		return err
	}
	switch c := command.(type) {
	case *instructions.RunCommand:
		return s.run(ctx, c)
	case *instructions.WorkdirCommand:
		return s.ChangeDirectory(ctx, c.Path)
	case *instructions.AddCommand:
		return s.add(ctx, c)
	case *instructions.CopyCommand:
		return s.copy(ctx, c)
	default:
		s.configure(command)
		return nil
	}
}

func (s *dockerStage) run(ctx context.Context, command *instructions.RunCommand) error {
	mounts, err := s.mounts(ctx, command)
	if err != nil {
		return err
	}
	env := map[string]string{}
	for _, name := range proxyArgs {
		if value := cmp.Or(s.build.Args[strings.ToLower(name)], s.build.Args[name]); value != "" {
			env[name], env[strings.ToLower(name)] = value, value
		}
	}
	maps.Copy(env, s.variables())
	return s.runContained(ctx, s.argsOf(command.ShellDependantCmdLine), env, mounts, instructions.GetNetwork(command) == instructions.NetworkNone)
}

// configure applies an instruction that changes no file.
func (s *dockerStage) configure(command instructions.Command) {
	switch c := command.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			s.Env[pair.Key] = pair.Value
			delete(s.BuildEnv, pair.Key)
			delete(s.args, pair.Key)
		}
	case *instructions.OnbuildCommand:
		s.onBuild = append(s.onBuild, c.Expression)
	case *instructions.UserCommand:
		s.User = c.User
	case *instructions.ShellCommand:
		s.shell = c.Shell
	case *instructions.CmdCommand:
		s.Cmd, s.hasCmd = s.argsOf(c.ShellDependantCmdLine), true
		s.StartArgs = slices.Concat(s.Entrypoint, s.Cmd)
	case *instructions.EntrypointCommand:
		if s.Entrypoint = s.argsOf(c.ShellDependantCmdLine); !s.hasCmd {
			s.Cmd = nil
		}
		s.StartArgs = slices.Concat(s.Entrypoint, s.Cmd)
	case *instructions.HealthCheckCommand:
		// The first word is NONE, CMD or CMD-SHELL.
		if s.ReadyArgs = c.Health.Test[1:]; c.Health.Test[0] == "CMD-SHELL" {
			s.ReadyArgs = slices.Concat(s.shell, s.ReadyArgs)
		}
		if len(s.ReadyArgs) > 0 && len(s.StartArgs) == 0 {
			// A health check tests the image's own command, so that must be started.
			s.StartArgs = slices.Concat(s.Entrypoint, s.Cmd)
		}
	default:
		s.b.logf("  (this means nothing to a sandbox)")
	}
}

func (s *dockerStage) argsOf(line instructions.ShellDependantCmdLine) []string {
	if !line.PrependShell {
		return line.CmdLine
	}
	script := strings.Join(line.CmdLine, " ")
	if len(line.Files) == 1 && parser.MustParseHeredoc(script) != nil {
		// The here-document is the script itself.
		if script = line.Files[0].Data; line.Files[0].Chomp {
			script = parser.ChompHeredocContent(script)
		}
		if first, _, _ := strings.Cut(script, "\n"); strings.HasPrefix(first, "#!") {
			return []string{"/bin/sh", "-c", `file=$(mktemp) && printf %s "$0" >"$file" && chmod +x "$file" && "$file" && rm "$file"`, script}
		}
	} else {
		for _, file := range line.Files {
			script += "\n" + file.Data + file.Name
		}
	}
	return append(slices.Clone(s.shell), script)
}
