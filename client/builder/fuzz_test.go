package builder

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

// dryRun follows a Dockerfile as far as that needs no sandbox, and says what it would do.
func dryRun(t *testing.T, text []byte) (plan []string, _ error) {
	d := &dockerBuild{Builder: &Builder{Log: io.Discard}, Dockerfile: Dockerfile{Text: bytes.NewReader(text)}}
	if err := d.parse(); err != nil {
		return nil, err
	}
	for _, stage := range d.stages {
		s := &dockerStage{Stage: d.FromLayers(stage.BaseName), build: d, args: variables{}}
		s.shell = []string{"sh", "-c"}
		for _, command := range stage.Commands {
			switch c := command.(type) {
			case *instructions.RunCommand:
				plan = append(plan, s.argsOf(c.ShellDependantCmdLine)...)
			case *instructions.WorkdirCommand, *instructions.AddCommand, *instructions.CopyCommand:
				plan = append(plan, fmt.Sprint(c))
			default:
				if err := s.do(t.Context(), command); err != nil {
					return nil, withLine(command.Location(), err)
				}
			}
		}
		plan = append(plan, fmt.Sprintf("%q %q %q %q %q %q", stage.BaseName, s.args, s.Env, s.User, s.StartArgs, s.ReadyArgs))
	}
	return plan, nil
}

func FuzzDockerfile(f *testing.F) {
	f.Add("ARG V=1\nFROM a:$V AS one\nARG V\nENV A=${V:-2} \\\n  B=\"x y\"\nUSER $A\nFROM one\nCOPY --from=one /a /b\n")
	f.Add("FROM a\nSHELL [\"bash\", \"-c\"]\nRUN <<-END\n\t#!/bin/sh\n\ttrue\n\tEND\nRUN cat <<A >a\ntext\nA\n")
	f.Add("# escape=`\nFROM a\nWORKDIR /w\nENTRYPOINT [\"a\"]\nCMD b `\n c\nHEALTHCHECK --interval=1s CMD true\nHEALTHCHECK NONE")
	f.Add("FROM a\nONBUILD RUN true\nRUN --mount=type=cache,target=/a true\nADD git@a.test:b c\n")
	f.Fuzz(func(t *testing.T, text string) {
		plan, err := dryRun(t, []byte(text))
		if located, ok := errors.AsType[lineError](err); ok {
			require.LessOrEqual(t, located.line, strings.Count(text, "\n")+1)
		}
		for how, saved := range textfiletest.OnWindows(text) {
			same, sameErr := dryRun(t, saved)
			require.Equal(t, plan, same, how)
			require.Equal(t, err == nil, sameErr == nil, how)
		}
	})
}

// Whatever else a .dockerignore says, what its last line names is not copied. Nor is anything
// from outside the context.
func FuzzContext(f *testing.F) {
	f.Add("# a comment\n*.log\n!dir/*\n", "*")
	f.Add("", "../outside")
	f.Add("", "up/outside")
	f.Add("dir\n!**/kept", "/")
	f.Add(`obj\Release`, ".")
	f.Add("*\n!dir/[\n", "dir")
	top := f.TempDir()
	dir := filepath.Join(top, "context")
	require.NoError(f, os.MkdirAll(filepath.Join(dir, "dir"), 0o755))
	require.NoError(f, os.Symlink("..", filepath.Join(dir, "up")))
	const private = "not for the image"
	for name, content := range map[string]string{"../outside": private, "secret": private, "a.log": "log", "dir/kept": "kept"} {
		require.NoError(f, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}

	f.Fuzz(func(t *testing.T, lines, pattern string) {
		copied := func(ignore []byte) (files []string) {
			require.NoError(t, os.WriteFile(filepath.Join(dir, ".dockerignore"), ignore, 0o600))
			source, err := OpenContext(dir)
			if err != nil {
				return nil
			}
			defer source.Close()
			names, _ := source.Match(t.Context(), pattern)
			for _, name := range names {
				var packed bytes.Buffer
				_ = source.Pack(t.Context(), &packed, name, Filter{}) // What it has written counts too.
				require.NotContains(t, packed.String(), private)
				for entries := tar.NewReader(&packed); ; {
					header, err := entries.Next()
					if err != nil {
						break
					}
					require.True(t, filepath.IsLocal(header.Name), header.Name)
					files = append(files, name+" "+header.Name)
				}
			}
			return files
		}
		ignore := "\n" + lines + "\n.dockerignore\nsecret\n"
		files := copied([]byte(ignore))
		for how, saved := range textfiletest.OnWindows(ignore) {
			require.Equal(t, files, copied(saved), how)
		}
	})
}
