// Package builder makes templates out of images and Dockerfiles, as a client of the
// public API. Each step runs in a session. Its result is cached as a template that expires,
// named by a hash of the step and of every step before it.
//
// This package serves Coppice's own programs, and its API may change in any release.
package builder

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/templatespec"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// CachePrefix begins the name of each template that caches a step.
	CachePrefix   = "build-cache/"
	cacheLifetime = 7 * 24 * time.Hour
	// buildTimeout is the longest that a build's sessions last.
	buildTimeout = 6 * time.Hour
	closeTimeout = 10 * time.Second
	// keyLabel is the label that holds the hash of a template's inputs.
	keyLabel = "coppice.build-key"
	// imageLabel marks a template whose disk holds an image and nothing else.
	imageLabel = "coppice.image-key"
)

// Builder is one build. Close it to delete its sessions.
type Builder struct {
	Client *client.Client
	// Spec describes the result. Its size and egress are those of the steps too.
	Spec *coppicev1.TemplateSpec
	// Log receives each step and its output.
	Log io.Writer
	// NoCache runs the steps from here on, even if their results are cached.
	NoCache bool
	// NoStart leaves out the stage's own start command and ready check.
	NoStart bool
	// Registry says how images are pulled.
	Registry []remote.Option

	sessions []session
	// downloader is the stage whose session fetches URLs.
	downloader *Stage
	// storedCaches has the names of the cache mounts that this build has stored.
	storedCaches map[string]bool
	// cleanups free the build's temporary files.
	cleanups []func()
}

type session struct {
	id string
	// release stops keeping it alive.
	release context.CancelFunc
}

// createSession makes an ephemeral session and keeps it alive until Close. If the builder is
// killed, the scheduler deletes the session.
func (b *Builder) createSession(ctx context.Context, request *coppicev1.CreateSessionRequest) (string, error) {
	request.Ephemeral = true
	created, err := b.Client.Sessions.CreateSession(ctx, request)
	if err != nil {
		return "", err
	}
	id := created.GetSession().GetId()
	ctx, release := context.WithCancel(ctx)
	// If this fails, the session is deleted, and the next step reports that.
	go func() { _ = b.Client.KeepAlive(ctx, id) }()
	b.sessions = append(b.sessions, session{id, release})
	return id, nil
}

// Close deletes the build's sessions. It uses the API key of ctx, which may have ended.
func (b *Builder) Close(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	for _, cleanup := range b.cleanups {
		cleanup()
	}
	for len(b.sessions) > 0 {
		b.deleteSession(ctx, b.sessions[0].id)
	}
}

func (b *Builder) deleteSession(ctx context.Context, id string) {
	i := slices.IndexFunc(b.sessions, func(s session) bool { return s.id == id })
	b.sessions[i].release()
	b.sessions = slices.Delete(b.sessions, i, i+1)
	_, err := b.Client.Sessions.DeleteSession(ctx, &coppicev1.DeleteSessionRequest{Session: id})
	if err != nil && status.Code(err) != codes.NotFound {
		b.logf("Could not delete the build's session %s, so Coppice will do that shortly: %s", id, status.Convert(err).Message())
	}
}

func (b *Builder) logf(format string, args ...any) { fmt.Fprintf(b.Log, format+"\n", args...) }

// cacheKey hashes values, which must be encodable as JSON.
func cacheKey(values ...any) string {
	encoded, _ := json.Marshal(values)
	return fmt.Sprintf("%x", sha256.Sum256(encoded))
}

// cached returns the named template, or nil if it is missing, would expire during the build,
// or the cache is off.
func (b *Builder) cached(ctx context.Context, name string) (*coppicev1.Template, error) {
	if b.NoCache {
		return nil, nil
	}
	found, err := b.Client.Templates.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Template: name})
	if end := found.GetTemplate().GetDeleteTime(); status.Code(err) == codes.NotFound || (end != nil && time.Until(end.AsTime()) < buildTimeout) {
		return nil, nil
	}
	return found.GetTemplate(), err
}

// Finish makes the template out of a stage, as a copy of its last step. Where that cannot be, as
// when a guest's kernel has written the disk, it puts the files on a new disk. Either way the
// template runs on every isolation driver, and holds nothing that a step has deleted.
func (b *Builder) Finish(ctx context.Context, s *Stage) (*coppicev1.Template, error) {
	defaults := &coppicev1.TemplateDefaults{Env: s.Env, BuildEnv: s.BuildEnv, User: s.User, Workdir: s.Workdir, StartArgs: s.StartArgs, ReadyArgs: s.ReadyArgs, OnBuild: s.onBuild}
	if b.NoStart {
		defaults.StartArgs, defaults.ReadyArgs = nil, nil
	}
	defaults = templatespec.Override(defaults, b.Spec.GetDefaults())
	size := cmp.Or(proto.CloneOf(b.Spec.GetSize()), &coppicev1.Size{})
	size.MemoryBytes = cmp.Or(size.GetMemoryBytes(), s.memoryBytes)
	key := cacheKey(s.key, defaults, size, b.Spec.GetCold(), b.Spec.GetLabels(), b.Spec.GetEgress())
	if old, err := b.cached(ctx, b.Spec.GetName()); err != nil || (old.GetLabels()[keyLabel] == key && !s.changed) {
		return old, err
	}
	spec := &coppicev1.TemplateSpec{
		Name: b.Spec.GetName(), Size: size, Cold: b.Spec.GetCold(), Egress: b.Spec.GetEgress(), DeleteTime: b.Spec.GetDeleteTime(),
		Defaults: defaults, Architecture: b.Spec.GetArchitecture(), Labels: map[string]string{keyLabel: key},
	}
	maps.Copy(spec.Labels, b.Spec.GetLabels())
	b.logf("Making the template")
	if s.image != nil && s.image.workdir == defaults.GetWorkdir() {
		return b.imageTemplate(ctx, s.image, spec)
	}
	if err := s.settle(ctx, path.Join("/", defaults.GetWorkdir())); err != nil {
		return nil, err
	}
	copied, err := b.Client.Templates.CopyTemplate(ctx, &coppicev1.CopyTemplateRequest{Spec: spec, Template: s.template})
	if status.Code(err) != codes.Unimplemented {
		return copied.GetTemplate(), err
	}
	b.logf("  (from its files: %s)", status.Convert(err).Message())
	if err := s.start(ctx); err != nil {
		return nil, err
	}
	return b.Client.ImportTemplate(ctx, spec, func(ctx context.Context, w io.Writer) error { return s.Pack(ctx, w, "/", Filter{}) })
}

// imageTemplate makes a template that holds an image. It reads the layers only if no template
// holds them yet.
func (b *Builder) imageTemplate(ctx context.Context, from *image, spec *coppicev1.TemplateSpec) (*coppicev1.Template, error) {
	label := map[string]string{imageLabel: cacheKey(from.id, from.workdir, spec.GetSize().GetDiskBytes(), spec.GetArchitecture())}
	maps.Copy(spec.Labels, label)
	if !b.NoCache {
		found, err := b.Client.Templates.ListTemplates(ctx, &coppicev1.ListTemplatesRequest{Labels: label, PageSize: 1})
		if err != nil {
			return nil, err
		}
		for _, other := range found.GetTemplates() {
			copied, err := b.Client.Templates.CopyTemplate(ctx, &coppicev1.CopyTemplateRequest{Spec: spec, Template: other.GetDigest()})
			// It may have been deleted since, or be lost or damaged in storage.
			if code := status.Code(err); code != codes.NotFound && code != codes.DataLoss && code != codes.Unimplemented {
				return copied.GetTemplate(), err
			}
		}
	}
	return b.Client.ImportTemplate(ctx, spec, from.layers...)
}
