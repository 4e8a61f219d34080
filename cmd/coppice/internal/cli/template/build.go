package template

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/client/builder"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// buildFlags are the flags of `template build`.
type buildFlags struct {
	spec                          *coppicev1.TemplateSpec
	image, dockerfile, session    string
	context, target, registryUser string
	args                          cliflag.Pairs
	start, ready                  string
	readyTimeout                  time.Duration
	noCache, noStart              bool
}

func buildCommand() *cobra.Command {
	var out output.Format
	b := buildFlags{args: cliflag.Pairs{}, spec: &coppicev1.TemplateSpec{
		Size: &coppicev1.Size{}, Labels: cliflag.Pairs{}, Egress: &coppicev1.Egress{}, Defaults: &coppicev1.TemplateDefaults{Env: cliflag.Pairs{}},
	}}
	cmd := out.AddFlags(&cobra.Command{
		Use: "build NAME[:TAG] (--image REF | --dockerfile FILE | --session ID[@SNAPSHOT])", Short: "Build a template and print its digest", Args: command.Args(1, 1),
		Long: "Build a template and print its digest. Steps run in a sandbox, which reaches only what --allow names.\n" +
			"With no source, NAME is one that Coppice has a recipe for, and that root builds from Debian's\npackages: " + strings.Join(baseimage.Variants(), ", ") + ".",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			ctx, stop := command.Interruptible(ctx)
			defer stop()
			b.spec.Name = args[0]
			built, err := b.run(ctx, c)
			if err != nil {
				return cmp.Or(context.Cause(ctx), err)
			}
			return out.ShowID(templateRecord{built})
		}),
	})
	flags, defaults := cmd.Flags(), b.spec.GetDefaults()
	flags.StringVar(&b.image, "image", "", "a `reference` in a registry, a file from 'docker save', a tar archive of a root filesystem, or a directory in OCI's layout")
	flags.StringVar(&b.dockerfile, "dockerfile", "", "a Dockerfile; FROM "+builder.TemplateScheme+"NAME begins with a template")
	flags.StringVar(&b.session, "session", "", "a session as it is now, memory and all, or one of its snapshots")
	cmd.MarkFlagsMutuallyExclusive("image", "dockerfile", "session")
	flags.StringVar(&b.context, "context", "", "the `directory` that COPY, ADD and bind mounts read (default the Dockerfile's)")
	flags.StringVar(&b.target, "target", "", "the Dockerfile's `stage` to build (default the last)")
	flags.Func("platform", "the `platform` to build for: linux/amd64 or linux/arm64 (default that of the template base)", func(platform string) (err error) {
		b.spec.Architecture, err = arch.Parse(platform)
		return err
	})
	flags.Var(b.args, "build-arg", "give an ARG its value (repeatable)")
	flags.BoolVar(&b.noCache, "no-cache", false, "run every step again, and empty its cache mounts first")
	flags.StringVar(&b.registryUser, "registry-user", "", "pull --image as this `user`, whose password comes on standard input (default Docker's logins)")
	flags.StringVar(&b.start, "start", "", "a shell `command` to have running in every session")
	flags.BoolVar(&b.noStart, "no-start", false, "leave out the Dockerfile's CMD, ENTRYPOINT and HEALTHCHECK")
	flags.StringVar(&b.ready, "ready", "", "a shell `command` that succeeds once a session is ready")
	flags.DurationVar(&b.readyTimeout, "ready-timeout", 0, "how long that may take (default 1m)")
	flags.BoolVar(&b.spec.Cold, "cold", false, "keep no memory, so that each session boots")
	flags.VarP(cliflag.Pairs(defaults.Env), "env", "e", "set a variable for every command (repeatable)")
	flags.StringVar(&defaults.User, "user", "", "the `user` of commands")
	flags.StringVar(&defaults.Workdir, "cwd", "", "the working `directory` of commands")
	flags.VarP(cliflag.Pairs(b.spec.Labels), "label", "l", "set a label (repeatable)")
	cliflag.AddSize(flags, b.spec.GetSize())
	cliflag.AddEgress(flags, b.spec.GetEgress())
	return cmd
}

func shellArgs(script string) []string {
	if script == "" {
		return nil
	}
	return []string{"/bin/sh", "-c", script}
}

func (b buildFlags) run(ctx context.Context, c *client.Client) (*coppicev1.Template, error) {
	if err := templatename.Check(b.spec.GetName()); err != nil {
		return nil, err
	}
	defaults := b.spec.GetDefaults()
	if defaults.StartArgs, defaults.ReadyArgs = shellArgs(b.start), shellArgs(b.ready); b.readyTimeout != 0 {
		defaults.ReadyTimeout = durationpb.New(b.readyTimeout)
	}
	if b.session != "" {
		return b.fromSession(ctx, c)
	}
	work := &builder.Builder{Client: c, Spec: b.spec, Log: os.Stderr, NoCache: b.noCache, NoStart: b.noStart, Registry: []remote.Option{remote.WithAuthFromKeychain(authn.DefaultKeychain)}}
	defer work.Close(ctx)
	stage, err := b.stage(ctx, work)
	if err != nil {
		return nil, err
	}
	defer output.StartProgress("making the template").Stop()
	return work.Finish(ctx, stage)
}

func (b buildFlags) stage(ctx context.Context, work *builder.Builder) (*builder.Stage, error) {
	switch {
	case b.dockerfile != "":
		text, err := os.Open(b.dockerfile)
		if err != nil {
			return nil, err
		}
		defer text.Close()
		files, err := builder.OpenContext(cmp.Or(b.context, filepath.Dir(b.dockerfile)))
		if err != nil {
			return nil, err
		}
		defer files.Close()
		if err := files.IgnoreFor(b.dockerfile); err != nil {
			return nil, err
		}
		return work.FromDockerfile(ctx, builder.Dockerfile{Text: text, Context: files, Args: b.args, Target: b.target})
	case b.image == "":
		variant, _, _ := strings.Cut(b.spec.GetName(), ":")
		return work.FromVariant(ctx, variant)
	case isImageFile(b.image):
		return work.FromFile(ctx, b.image)
	case b.registryUser != "":
		password, err := input.ReadSecret(ctx, "Password")
		if err != nil {
			return nil, err
		}
		work.Registry = []remote.Option{remote.WithAuth(&authn.Basic{Username: b.registryUser, Password: string(password)})}
	}
	return work.FromRegistry(ctx, b.image)
}

// isImageFile reports whether --image names a local file or OCI layout. An ordinary directory
// that happens to have an image's name does not count.
func isImageFile(path string) bool {
	info, err := os.Stat(path)
	_, noIndex := os.Stat(filepath.Join(path, "index.json"))
	return filepath.IsAbs(path) || strings.HasPrefix(path, ".") || (err == nil && (!info.IsDir() || noIndex == nil))
}

func (b buildFlags) fromSession(ctx context.Context, c *client.Client) (*coppicev1.Template, error) {
	session, snapshot, _ := strings.Cut(b.session, "@")
	if snapshot == "" {
		taken, err := command.Call(ctx, "taking a snapshot", c.Snapshots.CreateSnapshot, &coppicev1.CreateSnapshotRequest{Session: session, Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL})
		if err != nil {
			return nil, err
		}
		snapshot = taken.GetSnapshot().GetId()
	}
	made, err := command.Call(ctx, "storing the template", c.Templates.CreateTemplate, &coppicev1.CreateTemplateRequest{Spec: b.spec, Session: session, Snapshot: snapshot})
	return made.GetTemplate(), err
}
