package builder

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// dockerStage is a Stage with the state that only a Dockerfile build needs.
type dockerStage struct {
	*Stage
	build  *dockerBuild
	number int
	shell  []string
	args   variables
	// hasCmd says that the stage has a CMD of its own, which an ENTRYPOINT keeps.
	hasCmd bool
}

// unsupported names the unsupported feature that an instruction uses, or returns "".
func unsupported(command instructions.Command) string {
	switch c := command.(type) {
	case *instructions.OnbuildCommand:
		return "ONBUILD"
	case *instructions.RunCommand:
		if len(c.FlagsUsed) > 0 {
			return "RUN --" + c.FlagsUsed[0]
		}
	case *instructions.CopyCommand:
		if c.Parents || len(c.ExcludePatterns) > 0 || len(c.SourceContents) > 0 {
			return "COPY with --parents, --exclude or a here-document"
		}
	case *instructions.AddCommand:
		remote := func(source string) bool { return strings.Contains(source, "://") || strings.HasPrefix(source, "git@") }
		if len(c.ExcludePatterns) > 0 || len(c.SourceContents) > 0 || slices.ContainsFunc(c.SourcePaths, remote) {
			return "ADD with --exclude, a here-document or a URL"
		}
	}
	return ""
}

func (s *dockerStage) variables() variables {
	all := maps.Clone(s.args)
	maps.Copy(all, s.StepEnv())
	return all
}

func (s *dockerStage) do(ctx context.Context, command instructions.Command) error {
	known := s.variables()
	if arg, ok := command.(*instructions.ArgCommand); ok {
		return s.build.declare(arg, s.args, known)
	}
	if words, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		err := words.Expand(func(word string) (expanded string, err error) {
			expanded, _, err = s.build.lexer.ProcessWord(word, known)
			return expanded, err
		})
		if err != nil {
			return err
		}
	}
	switch c := command.(type) {
	case *instructions.RunCommand:
		return s.Run(ctx, s.argsOf(c.ShellDependantCmdLine), s.args)
	case *instructions.WorkdirCommand:
		return s.ChangeDirectory(ctx, c.Path)
	case *instructions.AddCommand:
		return s.Copy(ctx, s.build.Context, Copy{c.SourcePaths, c.DestPath, c.Chown, c.Chmod, c.Unpack == nil || *c.Unpack})
	case *instructions.CopyCommand:
		from := s.build.Context
		if c.From != "" {
			stage, err := s.build.source(ctx, c.From, s.number)
			if err != nil {
				return err
			}
			from = stage
		}
		return s.Copy(ctx, from, Copy{c.SourcePaths, c.DestPath, c.Chown, c.Chmod, false})
	default:
		s.configure(command)
		return nil
	}
}

// configure applies an instruction that changes no file.
func (s *dockerStage) configure(command instructions.Command) {
	switch c := command.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			s.Env[pair.Key] = pair.Value
			delete(s.BuildEnv, pair.Key)
		}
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
