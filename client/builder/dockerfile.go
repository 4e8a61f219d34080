package builder

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/linter"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/coppice/coppice/internal/textfile"
)

const (
	// TemplateScheme is the prefix with which FROM names a template instead of an image.
	TemplateScheme = "template://"
	maxDockerfile  = 1 << 20
	// dockerPath is what an image without a PATH is built with.
	dockerPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

var (
	// standardFrontend matches the values of "# syntax=" that name Docker's own frontend, in any registry.
	standardFrontend = regexp.MustCompile(`(^|/)docker/dockerfile(-upstream)?([:@]|$)`)
)

// Dockerfile describes a build from one.
type Dockerfile struct {
	Text    io.Reader
	Context Source
	// Args are the values of its ARG instructions.
	Args map[string]string
	// Target names the stage to build. The default is the last.
	Target string
}

// FromDockerfile runs the stages that the target needs, and returns the target.
func (b *Builder) FromDockerfile(ctx context.Context, file Dockerfile) (*Stage, error) {
	d := &dockerBuild{Builder: b, Dockerfile: file, outside: map[string]*dockerStage{}}
	if err := b.chooseArchitecture(ctx); err != nil {
		return nil, err
	}
	if err := d.parse(); err != nil {
		return nil, err
	}
	target := len(d.stages) - 1
	if file.Target != "" {
		if target = d.find(file.Target, len(d.stages)); target < 0 {
			return nil, fmt.Errorf("the Dockerfile has no stage %q", file.Target)
		}
	}
	built, err := d.build(ctx, target)
	if err != nil {
		return nil, err
	}
	return built.Stage, nil
}

type dockerBuild struct {
	*Builder
	Dockerfile
	lexer  *shell.Lex
	global variables
	stages []instructions.Stage
	built  []*dockerStage
	// outside has the images and templates that have been named, so that each is started once.
	outside map[string]*dockerStage
}

// variables are the values that are substituted into an instruction's words.
type variables map[string]string

func (v variables) Get(name string) (string, bool) {
	value, ok := v[name]
	return value, ok
}

func (v variables) Keys() []string { return slices.Collect(maps.Keys(v)) }

// lineError says where in the Dockerfile a build failed.
type lineError struct {
	line int
	error
}

func (e lineError) Error() string { return fmt.Sprintf("Dockerfile line %d: %v", e.line, e.error) }
func (e lineError) Unwrap() error { return e.error }

// withLine adds a line number to an error, unless it has one from another stage.
func withLine(location []parser.Range, err error) error {
	if _, located := errors.AsType[lineError](err); err == nil || located || len(location) == 0 {
		return err
	}
	return lineError{max(location[0].Start.Line, 1), err}
}

// parse refuses what is not supported before anything has been run.
func (d *dockerBuild) parse() error {
	text, err := io.ReadAll(io.LimitReader(d.Text, maxDockerfile+1))
	if err != nil {
		return err
	} else if len(text) > maxDockerfile {
		return errors.New("the Dockerfile is over 1 MiB")
	}
	var globals []instructions.ArgCommand
	text = textfile.Decode(text)
	tree, err := parser.Parse(bytes.NewReader(text))
	if err == nil {
		d.lexer = shell.NewLex(tree.EscapeToken)
		d.stages, globals, err = instructions.Parse(tree.AST, linter.New(&linter.Config{SkipAll: true}))
	}
	if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 {
		return withLine(located.Locations[0], err)
	} else if err != nil {
		return fmt.Errorf("read the Dockerfile: %w", err)
	}
	if len(d.stages) == 0 {
		return errors.New("the Dockerfile has no FROM")
	}
	if frontend, _, _, ok := parser.DetectSyntax(text); ok && !standardFrontend.MatchString(frontend) {
		d.logf("The frontend %q is not run: this is read as a standard Dockerfile", frontend)
	}
	d.built, d.global = make([]*dockerStage, len(d.stages)), d.automaticArgs()
	for _, arg := range globals {
		err = errors.Join(err, withLine(arg.Location(), d.declare(&arg, d.global, d.global)))
	}
	for _, stage := range d.stages {
		for _, command := range stage.Commands {
			err = errors.Join(err, withLine(command.Location(), check(command)))
		}
	}
	return err
}

// automaticArgs returns the global ARGs that every Dockerfile has.
func (d *dockerBuild) automaticArgs() variables {
	args := variables{"TARGETSTAGE": cmp.Or(d.Target, d.stages[len(d.stages)-1].Name, "default")}
	platform := d.platform()
	for _, side := range []string{"BUILD", "TARGET"} {
		maps.Copy(args, variables{
			side + "PLATFORM": platform.String(), side + "OS": platform.OS, side + "OSVERSION": "", side + "ARCH": platform.Architecture, side + "VARIANT": "",
		})
	}
	for name := range args {
		if value, ok := d.Args[name]; ok {
			args[name] = value
		}
	}
	return args
}

// declare gives each of an ARG's names the caller's value, its own, or else the global one.
func (d *dockerBuild) declare(command *instructions.ArgCommand, into, known variables) error {
	for _, arg := range command.Args {
		value, ok := d.Args[arg.Key]
		if !ok && arg.Value != nil {
			var err error
			if value, _, err = d.lexer.ProcessWord(*arg.Value, known); err != nil {
				return err
			}
		} else if !ok {
			if value, ok = d.global[arg.Key]; !ok {
				continue
			}
		}
		into[arg.Key], known[arg.Key] = value, value
	}
	return nil
}

// find returns the number of the named stage among those before the given one, or -1.
func (d *dockerBuild) find(name string, before int) int {
	return slices.IndexFunc(d.stages[:before], func(s instructions.Stage) bool { return strings.EqualFold(s.Name, name) })
}

// source resolves a name in a FROM or --from of the stage numbered within.
func (d *dockerBuild) source(ctx context.Context, name string, within int) (*dockerStage, error) {
	earlier := d.find(name, within)
	if number, err := strconv.Atoi(name); err == nil && number < within {
		earlier = number
	}
	if earlier >= 0 {
		return d.build(ctx, earlier)
	}
	if known := d.outside[name]; known != nil {
		return known, nil
	}
	var stage *Stage
	var err error
	if template, ok := strings.CutPrefix(name, TemplateScheme); ok {
		stage, err = d.FromTemplate(ctx, template)
	} else if name == "scratch" {
		stage = d.FromLayers(name)
	} else {
		stage, err = d.FromRegistry(ctx, name)
		if _, noTemplate := d.FromTemplate(ctx, name); err != nil && noTemplate == nil {
			err = fmt.Errorf("%w; for the template of that name, write %s%s", err, TemplateScheme, name)
		}
	}
	if err != nil {
		return nil, err
	}
	if len(stage.shell) == 0 {
		stage.shell = []string{"/bin/sh", "-c"}
	}
	d.outside[name] = &dockerStage{Stage: stage}
	return d.outside[name], nil
}

func (d *dockerBuild) build(ctx context.Context, number int) (*dockerStage, error) {
	if d.built[number] != nil {
		return d.built[number], nil
	}
	stage := d.stages[number]
	name, _, nameErr := d.lexer.ProcessWord(stage.BaseName, d.global)
	wanted, _, err := d.lexer.ProcessWord(stage.Platform, d.global)
	if err = errors.Join(nameErr, err); err == nil && wanted != "" && !strings.EqualFold(wanted, "linux") {
		err = d.usePlatform("the stage", wanted)
	}
	if err != nil {
		return nil, withLine(stage.Location, err)
	}
	base, err := d.source(ctx, name, number)
	if err != nil {
		return nil, withLine(stage.Location, err)
	}
	d.logf("%s", stage.SourceCode)
	s := &dockerStage{Stage: base.Branch(), build: d, number: number, args: variables{}}
	maps.Copy(s.args, base.args)
	if _, ok := s.Env["PATH"]; !ok {
		s.Env["PATH"] = dockerPath
	}
	if err := s.runTriggers(ctx); err != nil {
		return nil, withLine(stage.Location, err)
	}
	for _, command := range stage.Commands {
		d.logf("%s", command)
		if err := s.do(ctx, command); err != nil {
			return nil, withLine(command.Location(), err)
		}
	}
	d.built[number] = s
	return s, nil
}
