package builder

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// parseTrigger reads what follows an ONBUILD.
func parseTrigger(text string) (instructions.Command, error) {
	tree, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return nil, err
	} else if len(tree.AST.Children) != 1 {
		return nil, errors.New("ONBUILD takes one instruction")
	}
	command, err := instructions.ParseCommand(tree.AST.Children[0])
	if err != nil {
		return nil, err
	} else if _, nested := command.(*instructions.OnbuildCommand); nested {
		return nil, errors.New("ONBUILD cannot follow ONBUILD")
	}
	return command, check(command)
}

// runTriggers runs the ONBUILD instructions of the stage's base. They are not passed on.
func (s *dockerStage) runTriggers(ctx context.Context) error {
	triggers := s.onBuild
	s.onBuild = nil
	for _, text := range triggers {
		first, _, _ := strings.Cut(text, "\n")
		s.b.logf("ONBUILD %s", first)
		command, err := parseTrigger(text)
		if err == nil {
			err = s.do(ctx, command)
		}
		if err != nil {
			return fmt.Errorf("its ONBUILD %.200s: %w", first, err)
		}
	}
	return nil
}
