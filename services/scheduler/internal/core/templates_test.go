package core

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/templates"
)

// templateSource is a session's disk snapshot, from which a test builds templates.
type templateSource struct {
	r                 *rig
	session, snapshot string
	awaitReady        func(context.Context, *store.Session) error
}

func (r *rig) newTemplateSource() *templateSource {
	id := r.create(&coppicev1.CreateSessionRequest{})
	taken, err := r.Sessions.Snapshot(r.t.Context(), org, &coppicev1.CreateSnapshotRequest{Session: id})
	require.NoError(r.t, err)
	return &templateSource{r, id, taken.GetId(), func(context.Context, *store.Session) error { return nil }}
}

func (s *templateSource) tryBuild(spec *coppicev1.TemplateSpec) (*coppicev1.Template, error) {
	spec.Size = s.r.read(s.session).GetSize()
	return s.r.Templates.FromSnapshot(s.r.t.Context(), templates.Request{Org: org, Spec: spec, AwaitReady: s.awaitReady}, s.session, s.snapshot, "")
}

func (s *templateSource) build(spec *coppicev1.TemplateSpec) *store.Template {
	_, err := s.tryBuild(spec)
	require.NoError(s.r.t, err)
	return s.r.template(spec.GetName())
}

func (r *rig) template(nameOrDigest string) *store.Template {
	template, err := r.store.Template(r.t.Context(), org, nameOrDigest)
	require.NoError(r.t, err)
	return template
}

func (r *rig) hasTemplate(nameOrDigest string) bool {
	_, err := r.store.Template(r.t.Context(), org, nameOrDigest)
	require.Contains(r.t, []codes.Code{codes.OK, codes.NotFound}, status.Code(err))
	return err == nil
}

func (r *rig) used() *coppicev1.Resources {
	used, err := r.store.Used(r.t.Context(), org, "")
	require.NoError(r.t, err)
	return used
}

// expireTemplates runs the background pass as if some time had passed.
func (r *rig) expireTemplates(after time.Duration) {
	require.NoError(r.t, r.Templates.DeleteExpired(r.t.Context(), org, time.Now().Add(after)))
}

func (r *rig) deleteTemplate(nameOrDigest string) {
	require.NoError(r.t, r.Templates.Delete(r.t.Context(), org, &coppicev1.DeleteTemplateRequest{Template: nameOrDigest}))
}

// garbageOn empties a node's list of garbage, and returns whose snapshots it named.
func (r *rig) garbageOn(node string) (owners []string) {
	require.NoError(r.t, r.store.CollectGarbage(r.t.Context(), org, node, func(ref *nodev1.SnapshotRef) error {
		owners = append(owners, ref.GetSessionId())
		return nil
	}))
	return owners
}

func TestASessionStartsFromATemplatesMemoryOnlyIfItsSizeFits(t *testing.T) {
	r := newRig(t)
	template := r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "app"})
	require.NotNil(t, template.GetMemory())
	require.NotEqual(t, template.GetDisk().GetId(), template.GetMemory().GetId())
	assert.EqualValues(t, 1, r.used().GetSessions(), "the session that was booted for its memory is gone")

	for want, req := range map[string]*coppicev1.CreateSessionRequest{
		template.GetMemory().GetId(): {Template: template.GetDigest()},
		template.GetDisk().GetId():   {Template: "app", Size: &coppicev1.Size{Cpus: template.GetSize().GetCpus() + 1}},
	} {
		session := r.read(r.create(req))
		assert.Equal(t, want, session.Record.GetOrigin().GetSnapshotId())
		assert.Equal(t, template.GetDigest(), session.GetTemplateDigest())
	}
}

func TestAnIdenticalBuildNamesTheExistingTemplate(t *testing.T) {
	r := newRig(t)
	source := r.newTemplateSource()
	first := source.build(&coppicev1.TemplateSpec{Name: "first", Cold: true, DeleteTime: timestamppb.New(time.Now().Add(time.Hour))})
	second := source.build(&coppicev1.TemplateSpec{Name: "second", Cold: true})

	assert.Equal(t, first.GetId(), second.GetId())
	assert.Equal(t, []string{"first:latest", "second:latest"}, second.GetNames())
	assert.Nil(t, second.GetDeleteTime(), "the later deadline wins")
	assert.EqualValues(t, 1, r.used().GetTemplates())
	assert.Len(t, r.garbageOn(store.InStorage), 1, "the second copy is removed")
}

func (r *rig) copyTemplate(original string, spec *coppicev1.TemplateSpec) error {
	_, err := r.Templates.FromTemplate(r.t.Context(), templates.Request{Org: org, Spec: spec}, original)
	return err
}

func TestACopyHasItsOwnSnapshotAndDefaults(t *testing.T) {
	r := newRig(t)
	original := r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "original", Defaults: &coppicev1.TemplateDefaults{User: "app"}})
	require.NoError(t, r.copyTemplate("original", &coppicev1.TemplateSpec{Name: "copy", Cold: true}))
	copied := r.template("copy")
	assert.Empty(t, copied.GetConfig().GetUser())
	assert.Nil(t, copied.GetMemory())

	r.garbageOn(store.InStorage)
	r.deleteTemplate("original")
	r.expireTemplates(time.Hour)
	assert.Equal(t, []string{original.GetId()}, r.garbageOn(store.InStorage))
	assert.Equal(t, copied.GetId(), r.read(r.create(&coppicev1.CreateSessionRequest{Template: "copy"})).Record.GetOrigin().GetSessionId())
}

func TestACopyNeverSharesADigestWithADiskThatWasNotScrubbed(t *testing.T) {
	r := newRig(t)
	step := r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "step", Cold: true})
	require.NoError(t, r.copyTemplate("step", &coppicev1.TemplateSpec{Name: "copy", Cold: true, Size: step.GetSize()}))
	assert.NotEqual(t, step.GetDigest(), r.template("copy").GetDigest())
}

func TestADiskThatCannotBeScrubbedIsNotCopied(t *testing.T) {
	r := newRig(t)
	source := r.newTemplateSource()
	source.build(&coppicev1.TemplateSpec{Name: "mountable", Cold: true})
	r.node.with(func() { r.node.guestKernel, r.node.cannotScrub = true, true })
	r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "written", Cold: true})

	for original, why := range map[string]string{"base": "built in", "written": "a guest's kernel", "mountable": "an earlier release"} {
		err := r.copyTemplate(original, &coppicev1.TemplateSpec{Name: "copy", Cold: true})
		assert.Equal(t, codes.Unimplemented, status.Code(err), original)
		assert.ErrorContains(t, err, why)
	}
	assert.EqualValues(t, 2, r.used().GetTemplates())
}

func TestATemplateOutlivesItsLastNameByTenMinutes(t *testing.T) {
	r := newRig(t)
	moved := r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "app", Cold: true})
	deleted := r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "app", Cold: true})
	_, err := r.Templates.Tag(t.Context(), org, &coppicev1.TagTemplateRequest{Template: "app", Name: "app:v2"})
	require.NoError(t, err)
	r.deleteTemplate("app:latest")
	assert.Equal(t, []string{"app:v2"}, r.template(deleted.GetDigest()).GetNames())
	r.deleteTemplate("app")

	r.expireTemplates(9 * time.Minute)
	assert.True(t, r.hasTemplate(moved.GetDigest()), "its name has only moved")
	assert.False(t, r.hasTemplate(deleted.GetDigest()))
	assert.EqualValues(t, 2, r.used().GetTemplates())

	r.expireTemplates(11 * time.Minute)
	assert.False(t, r.hasTemplate(moved.GetDigest()))
	assert.Zero(t, r.used().GetTemplates())
	for _, place := range []string{store.InStorage, r.node.id} {
		assert.ElementsMatch(t, []string{moved.GetId(), deleted.GetId()}, r.garbageOn(place))
	}
	require.NoError(t, r.Snapshots.PersistRecords(t.Context(), org))
	assert.Empty(t, r.bucket.entries)
}

func TestTheBuiltInTemplateCannotBeDeleted(t *testing.T) {
	r := newRig(t)
	for ref, want := range map[string]codes.Code{"base": codes.InvalidArgument, r.template("base").GetDigest(): codes.NotFound} {
		assert.Equal(t, want, status.Code(r.Templates.Delete(t.Context(), org, &coppicev1.DeleteTemplateRequest{Template: ref})), ref)
	}
}

func TestTheQuotaOfTemplatesRefusesABuild(t *testing.T) {
	r := newRig(t)
	old, err := r.store.Organisation(t.Context(), org)
	require.NoError(t, err)
	limited, txn := proto.CloneOf(old), r.store.Begin(org)
	limited.Organisation.Quota = &coppicev1.Resources{Templates: 1}
	txn.PutOrganisation(old, limited)
	require.NoError(t, txn.Commit(t.Context()))

	r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "first"})
	_, err = r.newTemplateSource().tryBuild(&coppicev1.TemplateSpec{Name: "second"})
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.ErrorContains(t, err, "quota of templates")
}

func TestAFailedBuildLeavesNothing(t *testing.T) {
	r := newRig(t)
	source, notReady := r.newTemplateSource(), errors.New("not ready")
	before := r.used()
	source.awaitReady = func(context.Context, *store.Session) error { return notReady }
	_, err := source.tryBuild(&coppicev1.TemplateSpec{Name: "app"})

	assert.ErrorIs(t, err, notReady)
	assert.True(t, proto.Equal(before, r.used()))
	assert.Len(t, r.garbageOn(store.InStorage), 1)
}

func TestABuildIsDeletedOnlyIfItMissesTwoLeasesInARow(t *testing.T) {
	r := newRig(t)
	source := r.newTemplateSource()
	source.awaitReady = func(context.Context, *store.Session) error {
		r.expireTemplates(time.Minute)
		return nil
	}
	source.build(&coppicev1.TemplateSpec{Name: "late"})

	source.awaitReady = func(context.Context, *store.Session) error {
		// The build does renew its lease, which may come between two passes.
		for minutes := 1; r.used().GetTemplates() > 1 && minutes < 10; minutes++ {
			r.expireTemplates(time.Duration(minutes) * time.Minute)
		}
		return nil
	}
	_, err := source.tryBuild(&coppicev1.TemplateSpec{Name: "abandoned"})
	assert.ErrorContains(t, err, "the template has been deleted")
	assert.True(t, r.hasTemplate("late"))
}

func TestANodeThatFetchesATemplateIsToldToRemoveIt(t *testing.T) {
	r := newFleetRig(t)
	source := r.newTemplateSource()
	template := source.build(&coppicev1.TemplateSpec{Name: "app", Cold: true})
	home, other := r.nodesOf(source.session)
	home.with(func() { home.full = true })
	require.Equal(t, other.id, r.read(r.create(&coppicev1.CreateSessionRequest{Template: "app"})).GetNode())

	r.deleteTemplate("app")
	r.expireTemplates(time.Hour)
	assert.Equal(t, []string{template.GetId()}, r.garbageOn(other.id))
}

func TestARecoveredTemplateGetsBackTheNamesThatAreFree(t *testing.T) {
	lost := newRig(t)
	source := lost.newTemplateSource()
	source.build(&coppicev1.TemplateSpec{Name: "taken", Cold: true})
	template := source.build(&coppicev1.TemplateSpec{Name: "free", Cold: true})
	saved, err := lost.Snapshots.ReadRecord(t.Context(), org, template.GetId())
	require.NoError(t, err)

	r := newRig(t)
	newer := r.newTemplateSource().build(&coppicev1.TemplateSpec{Name: "taken", Cold: true})
	assert.ErrorContains(t, r.Templates.Recover(t.Context(), saved.GetTemplate()), "not in storage")
	r.bucket.put(template.GetDisk().GetId(), "")
	for range 2 {
		require.NoError(t, r.Templates.Recover(t.Context(), saved.GetTemplate()))
	}
	assert.Equal(t, []string{"free:latest"}, r.template(template.GetDigest()).GetNames())
	assert.Equal(t, newer.GetId(), r.template("taken").GetId())
	assert.EqualValues(t, 2, r.used().GetTemplates())
}
