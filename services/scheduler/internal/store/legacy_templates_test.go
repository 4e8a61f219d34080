package store

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/timeindex"
)

// newLegacyTemplate returns a template with memory in layout 1, and what it must be converted to.
func newLegacyTemplate(name string) (*recordv1.BucketRecord, *recordv1.OrganisationTemplate) {
	id, created, deadline := ids.Session.New(), timestamppb.Now(), timestamppb.New(time.Now().Add(time.Hour))
	want := &recordv1.OrganisationTemplate{
		Id: id, Organisation: org, Digest: "sha256:" + name, Names: []string{name + ":latest", name + ":v1"}, Labels: map[string]string{"a": "b"},
		Size: &coppicev1.Size{Cpus: 2, MemoryBytes: 100, DiskBytes: 1000}, Config: &nodev1.Template{Digest: "base", User: "root", StartArgs: []string{"serve"}},
		Disk:   &recordv1.TemplateSnapshot{Id: ids.Snapshot.New(), Node: "a", Info: &nodev1.SnapshotInfo{DiskId: "cold"}, CreateTime: created},
		Memory: &recordv1.TemplateSnapshot{Id: ids.Snapshot.New(), Node: "b", Info: &nodev1.SnapshotInfo{DiskId: "warm"}, CreateTime: created},
		Nodes:  []string{"a", "b"}, Published: true, CreateTime: created, DeleteTime: deadline, Serial: 7,
	}
	old := &recordv1.BucketRecord{Session: &recordv1.Session{
		Session: &coppicev1.Session{
			Id: id, Organisation: org, State: suspended, TemplateDigest: want.Digest, Labels: want.Labels, Size: want.Size,
			CreateTime: created, UpdateTime: created, DeleteTime: deadline,
		},
		Template: want.Config, Nodes: want.Nodes, Serial: want.Serial,
		LegacyTemplate: &recordv1.LegacyTemplate{Names: want.Names, DiskSnapshotId: want.Disk.Id, WarmSnapshotId: want.Memory.Id, Published: true},
	}}
	for _, s := range []*recordv1.TemplateSnapshot{want.Memory, want.Disk} {
		old.Snapshots = append(old.Snapshots, &recordv1.Snapshot{
			Node: s.Node, Info: s.Info, Snapshot: &coppicev1.Snapshot{Id: s.Id, SessionId: id, Name: "template-" + s.Id, CreateTime: created},
		})
	}
	return old, want
}

func (f fixture) redis(command ...any) {
	f.t.Helper()
	require.NoError(f.t, f.db.Redis.Do(f.t.Context(), command...).Err())
}

// putLegacy writes the keys that layout 1 has for a template.
func (f fixture) putLegacy(old *recordv1.BucketRecord) {
	session, kept := old.GetSession().GetSession(), old.GetSession().GetLegacyTemplate()
	id, key := session.GetId(), func(parts ...string) string { return database.OrgKey(org, parts...) }
	f.redis("SET", "coppice:layout", "1")
	f.redis("SADD", "coppice:organisations", org)
	f.redis("HSET", key("session", id), "revision", "old", "record", must(record.Marshal(old.GetSession())))
	f.redis("ZADD", key("keepers"), 0, timeindex.Member(session.GetCreateTime().AsTime(), id))
	f.redis("ZADD", key("due"), session.GetDeleteTime().AsTime().UnixMilli(), id)
	f.redis("HINCRBY", key("used"), "templates ", 1)
	if old.GetSession().GetLease() != nil {
		f.redis("ZADD", key("leased"), 0, id)
	}
	if kept.GetPublished() {
		for _, ref := range append([]string{session.GetTemplateDigest()}, kept.GetNames()...) {
			f.redis("HSET", key("templates"), ref, id)
		}
	}
	for _, s := range old.GetSnapshots() {
		f.redis("HSET", key("snapshots", id), s.GetSnapshot().GetId(), must(record.Marshal(s)))
		f.redis("HSET", key("snapshot-names", id), s.GetSnapshot().GetName(), s.GetSnapshot().GetId())
		f.redis("ZADD", key("snapshot-order", id), 0, timeindex.Member(session.GetCreateTime().AsTime(), s.GetSnapshot().GetId()))
	}
}

// assertTemplate checks every way in which a template is read.
func (f fixture) assertTemplate(want *recordv1.OrganisationTemplate) {
	f.t.Helper()
	ctx := f.t.Context()
	for _, ref := range append([]string{want.GetDigest()}, want.GetNames()...) {
		got := must(f.Template(ctx, org, ref))
		assert.GreaterOrEqual(f.t, got.GetSerial(), want.GetSerial())
		got.Version, got.Serial = 0, want.GetSerial()
		assert.True(f.t, proto.Equal(want, got.OrganisationTemplate), "%v\n%v", want, got.OrganisationTemplate)
	}
	// Sessions that were created from it refer to its snapshots.
	origin := must(f.SnapshotOf(ctx, NewTemplate(want).SnapshotRef(want.GetMemory().GetId())))
	assert.Equal(f.t, "warm", origin.GetInfo().GetDiskId())
	_, err := f.Session(ctx, org, want.GetId())
	assert.Equal(f.t, codes.NotFound, status.Code(err), "a template is not a session")
}

func (f fixture) requireMigrated(want ...*recordv1.OrganisationTemplate) {
	f.t.Helper()
	ctx, keys := f.t.Context(), []string{"keepers", "templates", "templates-due", "unfiled", "used"}
	for _, template := range want {
		f.assertTemplate(template)
		assert.Contains(f.t, must(f.StaleBucketRecords(ctx, org)), template.GetId(), "the bucket's record is rewritten")
		keys = append(keys, "template:"+template.GetId())
	}
	assert.ElementsMatch(f.t, keys, f.keys(org))
	assert.True(f.t, proto.Equal(&coppicev1.Resources{Templates: uint64(len(want))}, must(f.Used(ctx, org, ""))))
	assert.Len(f.t, must(f.DueTemplates(ctx, org, time.Now().Add(2*time.Hour))), len(want))
	assert.Equal(f.t, "2", must(f.db.Redis.Get(ctx, "coppice:layout").Result()))
	assert.True(f.t, must(f.another().isMigrated(ctx)))
}

func TestSchedulersMigrateTemplatesConcurrently(t *testing.T) {
	f := newFixture(t)
	var want []*recordv1.OrganisationTemplate
	for _, name := range []string{"a", "b", "c", "d", "e", "f"} {
		old, converted := newLegacyTemplate(name)
		f.putLegacy(old)
		want = append(want, converted)
	}
	// A migration is not a build, so a quota does not refuse it.
	f.redis("HSET", database.OrgKey(org, "quotas"), "templates ", 1)

	var schedulers sync.WaitGroup
	for _, scheduler := range []fixture{f.another(), f.another(), f.another()} {
		schedulers.Go(func() { scheduler.Migrate(t.Context()) })
	}
	for !must(f.isMigrated(t.Context())) {
		listed, _, err := f.ListTemplates(t.Context(), org, nil, 100)
		require.NoError(t, err)
		require.Len(t, listed, len(want), "no template is missing at any time")
		time.Sleep(2 * time.Millisecond)
	}
	schedulers.Wait()
	f.redis("DEL", database.OrgKey(org, "quotas"))
	f.requireMigrated(want...)
}

func TestAnInterruptedMigrationIsFinished(t *testing.T) {
	f := newFixture(t)
	first, wantFirst := newLegacyTemplate("first")
	f.putLegacy(first)
	require.NoError(t, f.migrateTemplates(t.Context(), org))
	second, wantSecond := newLegacyTemplate("second")
	f.putLegacy(second)

	// The scheduler stops just after it has changed the layout's version.
	ctx, stop := context.WithCancel(t.Context())
	var stopped sync.WaitGroup
	stopped.Go(func() { f.Migrate(ctx) })
	require.Eventually(t, func() bool { return !must(f.db.HasPreviousLayout(t.Context())) }, time.Minute, time.Millisecond)
	stop()
	stopped.Wait()
	require.False(t, must(f.another().isMigrated(t.Context())))
	f.assertTemplate(wantFirst)
	f.assertTemplate(wantSecond)

	f.another().Migrate(t.Context())
	f.requireMigrated(wantFirst, wantSecond)
}

func TestTemplatesStayInTheOldLayoutWhileAnOldSchedulerRuns(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	old, want := newLegacyTemplate("app")
	f.putLegacy(old)
	f.redis("SET", "coppice:scheduler:old", "")
	require.NoError(t, f.RenewSchedulerLease(ctx, "new", time.Hour))
	keys := f.keys(org)

	require.ErrorIs(t, f.migrate(ctx), errOldScheduler)
	assert.True(t, must(f.db.HasPreviousLayout(ctx)))
	brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	assert.Error(t, f.AwaitMigration(brief))

	// A create on another node is the one thing that still writes the record.
	require.NoError(t, f.AddTemplateNode(ctx, must(f.Template(ctx, org, "app")), "c"))
	want.Nodes = []string{"a", "b", "c"}
	f.assertTemplate(want)
	assert.ElementsMatch(t, keys, f.keys(org))

	f.redis("DEL", "coppice:scheduler:old")
	f.Migrate(ctx)
	f.requireMigrated(want)
	assert.NoError(t, f.AwaitMigration(ctx))
}

func TestALegacyBuildThatWasCutOffExpires(t *testing.T) {
	f := newFixture(t)
	old, _ := newLegacyTemplate("app")
	old.Snapshots, old.Session.LegacyTemplate, old.Session.Lease = nil, &recordv1.LegacyTemplate{}, &recordv1.Lease{}
	f.putLegacy(old)
	require.NoError(t, f.migrateTemplates(t.Context(), org))

	assert.Len(t, must(f.DueTemplates(t.Context(), org, time.Now())), 1)
	assert.Empty(t, must(f.SessionLeases(t.Context(), org)))
}

func TestBucketRecordsOfBothFormatsAreRead(t *testing.T) {
	old, want := newLegacyTemplate("app")
	assert.True(t, proto.Equal(want, TemplateInBucketRecord(old)))
	assert.True(t, proto.Equal(want, TemplateInBucketRecord(&recordv1.BucketRecord{Template: want})))
	assert.Nil(t, TemplateInBucketRecord(&recordv1.BucketRecord{Session: newSession().Record}))
}
