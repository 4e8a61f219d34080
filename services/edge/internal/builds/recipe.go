package builds

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/client/builder"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/edge/internal/reply"
	"github.com/coppice/coppice/services/edge/internal/sandbox"
)

const (
	// e2bBaseImage is the image that the SDKs build on by default.
	e2bBaseImage = "e2bdev/base"
	readyTimeout = 10 * time.Minute
	// addUser creates the account that programs written for E2B expect.
	addUser = `id user >/dev/null 2>&1 || useradd --create-home --shell /bin/bash user 2>/dev/null || adduser -D user
mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user`
)

// portCheck matches the SDKs' commands that wait for a port. Few images have `ss`, so these are
// replaced by a connection from bash.
var portCheck = regexp.MustCompile(`\[ -n "\$\(ss -Htuln sport = :(\d+)\)" \]|ss -tuln \| grep :(\d+)`)

// Recipe is an SDK's description of a template.
type Recipe struct {
	FromImage    string `json:"fromImage"`
	FromTemplate string `json:"fromTemplate"`
	Registry     struct {
		Type               string `json:"type"`
		Username           string `json:"username"`
		Password           string `json:"password"`
		ServiceAccountJSON string `json:"serviceAccountJson"`
	} `json:"fromImageRegistry"`
	Start string `json:"startCmd"`
	Ready string `json:"readyCmd"`
	Force bool   `json:"force"`
	Steps []Step `json:"steps"`
}

// Step is one instruction.
type Step struct {
	Type      string   `json:"type"`
	Args      []string `json:"args"`
	FilesHash string   `json:"filesHash"`
	Force     bool     `json:"force"`
}

// bash runs a script in a login shell, as E2B does.
func bash(script string) []string {
	if script == "" {
		return nil
	}
	return []string{"/bin/bash", "-l", "-c", script}
}

// run builds the template. On failure, it returns the name of the step that failed.
func (b *Build) run(ctx context.Context, recipe Recipe) (string, error) {
	work := &builder.Builder{Client: b.all.api, Log: b, NoCache: recipe.Force, Spec: &coppicev1.TemplateSpec{
		Name: b.Names[0], Size: b.size, Egress: b.egress,
		Defaults: &coppicev1.TemplateDefaults{StartArgs: bash(recipe.Start), ReadyArgs: bash(portCheck.ReplaceAllString(recipe.Ready, "(: </dev/tcp/127.0.0.1/$1$2) || (: </dev/tcp/::1/$1$2)")), ReadyTimeout: durationpb.New(readyTimeout)},
	}}
	ctx = client.OnWait(ctx, func(wait client.Wait) { fmt.Fprintln(b, wait) })
	defer work.Close(ctx)
	stage, err := b.baseStage(ctx, work, recipe)
	if err != nil {
		return "base", err
	}
	for i, step := range recipe.Steps {
		work.NoCache = work.NoCache || step.Force
		fmt.Fprintln(b, step.Type, strings.Join(step.Args, " "))
		if err := b.runStep(ctx, stage, step); err != nil {
			return strconv.Itoa(i + 1), err
		}
	}
	// The slash keeps a directory that the recipe has chosen from being taken for each user's home.
	if stage.Workdir == baseimage.Workdir && slices.ContainsFunc(recipe.Steps, func(step Step) bool { return step.Type == "WORKDIR" }) {
		stage.Workdir += "/"
	}
	template, err := work.Finish(ctx, stage)
	if err == nil {
		err = b.all.Tag(ctx, template.GetDigest(), b.ID, b.Names)
	}
	if name, _, _ := strings.Cut(b.Names[0], ":"); err == nil {
		err = b.all.prune(ctx, name)
	}
	return "finalize", err
}

func (b *Build) baseStage(ctx context.Context, work *builder.Builder, recipe Recipe) (*builder.Stage, error) {
	if image := strings.TrimSuffix(recipe.FromImage, ":latest"); image == "" || image == e2bBaseImage {
		return work.FromTemplate(ctx, sandbox.TemplateName(cmp.Or(recipe.FromTemplate, templatename.Base)))
	}
	login := authn.Anonymous
	switch registry := recipe.Registry; registry.Type {
	case "":
	case "registry":
		login = &authn.Basic{Username: registry.Username, Password: registry.Password}
	case "gcp":
		login = &authn.Basic{Username: "_json_key", Password: registry.ServiceAccountJSON}
	default:
		return nil, fmt.Errorf("a registry of the type %q is not supported: log in to it with a user name and a password", registry.Type)
	}
	work.Registry = []remote.Option{remote.WithTransport(b.all.registry), remote.WithAuth(login)}
	stage, err := work.FromRegistry(ctx, recipe.FromImage)
	if err != nil {
		return nil, err
	}
	stage.User, stage.Workdir = "", ""
	err = stage.Run(ctx, []string{"/bin/sh", "-ec", addUser}, nil)
	stage.User, stage.Workdir = baseimage.User, baseimage.Workdir
	return stage, err
}

func (b *Build) runStep(ctx context.Context, stage *builder.Stage, step Step) error {
	// Pad the arguments, so that missing ones are empty.
	args := append(slices.Clone(step.Args), "", "", "", "")
	switch step.Type {
	case "RUN":
		defer func(user string) { stage.User = user }(stage.User)
		stage.User = cmp.Or(args[1], stage.User)
		return runError(args[0], stage.Run(ctx, bash(cmp.Or(args[0], ":")), nil))
	case "COPY", "ADD":
		return b.all.unpack(FilesName(b.owner, step.FilesHash), func(dir string) error {
			files, err := builder.OpenContext(dir)
			if err != nil {
				return err
			}
			defer files.Close()
			what := builder.Copy{Patterns: args[:1], Destination: args[1], Owner: cmp.Or(args[2], stage.User), Mode: args[3]}
			// The archive holds only what the SDK has matched.
			if fixed, _, deep := strings.Cut(args[0], "**"); deep {
				what.Patterns = []string{path.Dir(fixed + "*")}
			}
			if strings.ContainsAny(args[0], "*?[") {
				what.Destination += "/"
			}
			return stage.Copy(ctx, files, what)
		})
	case "WORKDIR":
		return stage.ChangeDirectory(ctx, args[0])
	case "USER":
		stage.User = args[0]
	case "ENV", "ARG":
		// The SDKs send a Dockerfile's ENV and ARG the same way as set_envs, which applies only
		// during the build.
		for i := 0; i < len(step.Args); i += 2 {
			known := stage.StepEnv()
			stage.BuildEnv[args[i]] = os.Expand(args[i+1], func(name string) string { return cmp.Or(known[name], "$"+name) })
		}
	default:
		return fmt.Errorf("a step of the type %q is not supported", step.Type)
	}
	return nil
}

// runError describes a RUN step's failure in E2B's words.
func runError(script string, err error) error {
	if err == nil {
		return nil
	}
	cause := status.Convert(reply.FromGuest(err))
	if cause.Code() == codes.Unauthenticated {
		return fmt.Errorf("failed to run command '%.200s': command failed: unauthenticated: %s", script, cause.Message())
	}
	return fmt.Errorf("failed to run command '%.200s': %s", script, cause.Message())
}
