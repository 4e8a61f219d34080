package builder

import (
	"archive/tar"
	"context"
	"maps"
	"path"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/templatename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// root is numeric, so that it works in an image without /etc/passwd.
const root = "0:0"

// Stage is a filesystem that is being built, with the defaults of the future template.
type Stage struct {
	// BuildEnv overrides Env, but only for steps, the start command and the ready check.
	Env, BuildEnv        map[string]string
	User, Workdir        string
	StartArgs, ReadyArgs []string
	// Entrypoint and Cmd are the image's, which start nothing by themselves.
	Entrypoint, Cmd []string

	b *Builder
	// shell is the image's SHELL, if it has one.
	shell []string
	// onBuild has the instructions for a Dockerfile that begins with this stage.
	onBuild []string
	// memoryBytes is the template's memory size unless the build sets one.
	memoryBytes uint64
	// key is the cache key of the files. They are in the session, or else in the template, or else in the image.
	key      string
	session  string
	template string
	// builtIn says that the template is the operator's.
	builtIn bool
	// image is nil once a step has been made on it.
	image *image
	// changed is set once a step has run, because it may have produced different files under
	// the same key.
	changed bool
}

// image is the layers that a stage begins with.
type image struct {
	id string
	// workdir is created if the layers lack it.
	workdir string
	layers  []client.Layer
}

// FromTemplate begins a stage with a template.
func (b *Builder) FromTemplate(ctx context.Context, name string) (*Stage, error) {
	found, err := b.Client.Templates.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Template: name, IncludeBuildEnv: true})
	if err == nil {
		err = b.usePlatform("the template "+name, arch.Of(found.GetTemplate().GetArchitecture()))
		if err != nil && templatename.Canonical(name) == templatename.Canonical(templatename.Base) {
			return b.FromTemplate(ctx, templatename.BaseFor(b.Spec.GetArchitecture()))
		}
	}
	if err != nil {
		return nil, err
	}
	digest, d := found.GetTemplate().GetDigest(), found.GetTemplate().GetDefaults()
	s := &Stage{
		b: b, key: cacheKey(digest, b.Spec.GetSize()), template: digest, builtIn: found.GetTemplate().GetBuiltIn(),
		Env: map[string]string{}, BuildEnv: map[string]string{}, User: d.GetUser(), Workdir: d.GetWorkdir(), StartArgs: d.GetStartArgs(), ReadyArgs: d.GetReadyArgs(),
		onBuild: d.GetOnBuild(),
	}
	maps.Copy(s.Env, d.GetEnv())
	maps.Copy(s.BuildEnv, d.GetBuildEnv())
	return s, nil
}

// Branch begins a new stage from this one's current state.
func (s *Stage) Branch() *Stage {
	branch := *s
	branch.Env, branch.BuildEnv, branch.session = maps.Clone(s.Env), maps.Clone(s.BuildEnv), ""
	return &branch
}

// StepEnv returns the variables that the stage's steps get.
func (s *Stage) StepEnv() map[string]string {
	env := maps.Clone(s.Env)
	maps.Copy(env, s.BuildEnv)
	return env
}

func (s *Stage) cacheSpec(name string) *coppicev1.TemplateSpec {
	return &coppicev1.TemplateSpec{
		Name: name, Defaults: &coppicev1.TemplateDefaults{}, Size: s.b.Spec.GetSize(), Cold: true, Labels: map[string]string{},
		Architecture: s.b.Spec.GetArchitecture(), DeleteTime: timestamppb.New(time.Now().Add(cacheLifetime)),
	}
}

// start gives the stage a session.
func (s *Stage) start(ctx context.Context) (err error) {
	if s.session != "" {
		return nil
	}
	if s.template == "" {
		kept, err := s.b.cached(ctx, CachePrefix+s.key)
		if kept == nil && err == nil {
			spec := s.cacheSpec(CachePrefix + s.key)
			spec.Defaults.Workdir = s.image.workdir
			kept, err = s.b.imageTemplate(ctx, s.image, spec)
		}
		if s.template = kept.GetDigest(); err != nil {
			return err
		}
	}
	never := durationpb.New(0)
	s.session, err = s.b.createSession(ctx, &coppicev1.CreateSessionRequest{
		Template: s.template, Bare: true, Size: s.b.Spec.GetSize(), Egress: s.b.Spec.GetEgress(),
		Labels: map[string]string{"coppice.build": s.b.Spec.GetName()}, DeleteTime: timestamppb.New(time.Now().Add(buildTimeout)),
		SnapshotSchedule: &coppicev1.SnapshotSchedule{DiskInterval: never, FullInterval: never, UploadInterval: never},
	})
	return err
}

// step runs change in the stage's session, unless its result is cached. The result must depend
// only on the stage's files and on inputs.
func (s *Stage) step(ctx context.Context, change func() error, inputs ...any) error {
	key := cacheKey(s.key, inputs)
	if !s.changed {
		if kept, err := s.b.cached(ctx, CachePrefix+key); err != nil {
			return err
		} else if kept != nil {
			s.b.logf("  (cached)")
			s.key, s.session, s.template, s.builtIn, s.image = key, "", kept.GetDigest(), false, nil
			return nil
		}
	}
	if err := s.start(ctx); err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	taken, err := s.snapshot(ctx)
	if err != nil {
		return err
	}
	kept, err := s.b.Client.Templates.CreateTemplate(ctx, &coppicev1.CreateTemplateRequest{
		Spec: s.cacheSpec(CachePrefix + key), Session: s.session, Snapshot: taken, PreviousTemplate: s.template,
	})
	s.key, s.template, s.builtIn, s.image, s.changed = key, kept.GetTemplate().GetDigest(), false, nil, true
	return err
}

// snapshot returns the id of a new snapshot of the session's disk.
func (s *Stage) snapshot(ctx context.Context) (string, error) {
	taken, err := s.b.Client.Snapshots.CreateSnapshot(ctx, &coppicev1.CreateSnapshotRequest{Session: s.session, Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK})
	return taken.GetSnapshot().GetId(), err
}

// settle leaves the stage's files, with a working directory, in a template of the organisation's own.
func (s *Stage) settle(ctx context.Context, workdir string) error {
	if !s.builtIn {
		if err := s.start(ctx); err != nil {
			return err
		}
		if there, err := s.isDirectory(ctx, workdir); there || err != nil {
			return err
		}
	}
	return s.step(ctx, func() error { return s.makeDirectory(ctx, workdir, 0, 0) }, "workdir", workdir, root)
}

// ChangeDirectory sets the working directory. If that is not there, it is made for the stage's user.
func (s *Stage) ChangeDirectory(ctx context.Context, dir string) error {
	s.Workdir = s.absolute(dir)
	return s.step(ctx, func() error {
		uid, gid, err := s.lookUp(ctx, s.User)
		if err != nil {
			return err
		}
		return s.makeDirectory(ctx, s.Workdir, uid, gid)
	}, "workdir", s.Workdir, s.User)
}

// makeDirectory creates a directory and its missing parents, with the given owner.
func (s *Stage) makeDirectory(ctx context.Context, dir string, uid, gid int) error {
	dir = path.Clean(dir)
	if there, err := s.isDirectory(ctx, dir); there || err != nil {
		return err
	}
	if err := s.makeDirectory(ctx, path.Dir(dir), uid, gid); err != nil {
		return err
	}
	return s.unpack(ctx, dir, func(w *tar.Writer) error {
		return w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: ".", Mode: 0o755, Uid: uid, Gid: gid, ModTime: time.Now()})
	})
}

func (s *Stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.Workdir, name)
}

func (s *Stage) isDirectory(ctx context.Context, name string) (bool, error) {
	if strings.HasSuffix(name, "/") || path.Base(name) == "." {
		return true, nil
	}
	found, err := s.stat(ctx, s.absolute(name), true)
	return found.GetType() == coppicev1.FileType_FILE_TYPE_DIRECTORY, err
}
