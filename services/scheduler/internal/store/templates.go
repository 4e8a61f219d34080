package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/reason"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/templatename"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/timeindex"
)

// An organisation has these keys for its templates, beside the hash "template:ID" for each.
const (
	// templateRefs is a hash from each published template's names and digest to its id.
	templateRefs = "templates"
	// templateIndex orders all templates by age. The key's name is from an earlier release.
	templateIndex = "keepers"
	// templatesDue is a sorted set of ids, by when the template's deadline or lease expires.
	templatesDue = "templates-due"
)

// Template is a template's record as it was read. Writing it back fails with ErrConflict if it
// has changed since.
type Template struct {
	*recordv1.OrganisationTemplate

	revision   string
	storedRefs []string
	// legacy is set if the record was converted from layout 1. Writing it migrates it.
	legacy *legacyRecord
}

// NewTemplate wraps a record that is not stored yet.
func NewTemplate(r *recordv1.OrganisationTemplate) *Template {
	return &Template{OrganisationTemplate: r}
}

func (t *Template) markStored(revision string) {
	t.revision, t.storedRefs, t.legacy = revision, t.refs(), nil
}

// refs lists the names and the digest by which callers find the template.
func (t *Template) refs() []string {
	if !t.GetPublished() {
		return nil
	}
	return append(slices.Clone(t.GetNames()), t.GetDigest())
}

// BuiltIn reports whether this is the template "base". Nodes provide that, so it has no id,
// size or snapshots here, and cannot be written.
func (t *Template) BuiltIn() bool { return t.GetId() == "" }

// SnapshotRef names one of the template's snapshots, or with an empty id all of them.
func (t *Template) SnapshotRef(id string) *nodev1.SnapshotRef {
	return &nodev1.SnapshotRef{Organisation: t.GetOrganisation(), SessionId: t.GetId(), SnapshotId: id}
}

// Snapshot returns one of the template's snapshots in the form that sandboxes start from.
func (t *Template) Snapshot(of *recordv1.TemplateSnapshot) *recordv1.Snapshot {
	snapshot := &coppicev1.Snapshot{
		Id: of.GetId(), SessionId: t.GetId(), CreateTime: of.GetCreateTime(),
		Kind: coppicev1.SnapshotKind_SNAPSHOT_KIND_DISK, Durability: coppicev1.Durability_DURABILITY_STORED,
	}
	if of.GetId() == t.GetMemory().GetId() {
		snapshot.Kind = coppicev1.SnapshotKind_SNAPSHOT_KIND_FULL
	}
	return &recordv1.Snapshot{Snapshot: snapshot, Node: of.GetNode(), Info: of.GetInfo()}
}

// Template finds the built-in template, or one of an organisation's, by its name or its digest.
func (s *Store) Template(ctx context.Context, org, nameOrDigest string) (*Template, error) {
	ref := templatename.Canonical(nameOrDigest)
	if !strings.HasPrefix(ref, templatename.Base+":") && !strings.HasPrefix(ref, templatename.DigestPrefix) {
		return s.OwnTemplate(ctx, org, ref)
	}
	all, readErr := s.readBuiltIns(ctx)
	for _, architecture := range []string{"", arch.AMD64, arch.ARM64} {
		name := templatename.BaseFor(architecture)
		base, err := s.pickBuiltIn(all, architecture)
		if digest := templatename.DigestPrefix + base.GetDigest(); ref == name || ref == digest {
			if err := cmp.Or(readErr, err); err != nil {
				return nil, err
			}
			return NewTemplate(&recordv1.OrganisationTemplate{Digest: digest, Names: []string{name}, Config: base, CreateTime: base.GetCreateTime()}), nil
		}
	}
	return s.OwnTemplate(ctx, org, ref)
}

// OwnTemplate finds one of an organisation's templates by its NAME:TAG or its digest.
func (s *Store) OwnTemplate(ctx context.Context, org, ref string) (*Template, error) {
	if cached := s.templates.get(org, ref); cached != nil {
		if current, err := s.isCurrent(ctx, ref, cached); err != nil {
			return nil, err
		} else if current {
			return cached, nil
		}
	}
	id, err := s.db.Field(ctx, database.OrgKey(org, templateRefs), ref)
	if err != nil {
		return nil, err
	}
	found, err := s.Templates(ctx, org, id)
	if err == nil && found[id] == nil {
		err = reason.NoTemplate.Errorf(codes.NotFound, "there is no template %.200q: list the templates, or build it", strings.TrimSuffix(ref, ":"+templatename.DefaultTag))
	}
	s.templates.put(org, ref, found[id])
	return found[id], err
}

// TemplateByID reads a template, whether or not it is published.
func (s *Store) TemplateByID(ctx context.Context, org, id string) (*Template, error) {
	found, err := s.Templates(ctx, org, id)
	if err == nil && found[id] == nil {
		err = status.Error(codes.NotFound, "the template has been deleted")
	}
	return found[id], err
}

// Templates reads those of the templates that exist, by id.
func (s *Store) Templates(ctx context.Context, org string, ids ...string) (map[string]*Template, error) {
	replies, legacy := map[string]*redis.MapStringStringCmd{}, map[string]legacyReplies{}
	err := database.Retry(ctx, func() error {
		_, err := s.db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, id := range ids {
				// In this order, a template that is migrated between the two reads is still found.
				legacy[id] = readLegacyTemplate(ctx, pipe, org, id)
				replies[id] = pipe.HGetAll(ctx, database.OrgKey(org, "template", id))
			}
			return nil
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	found := map[string]*Template{}
	for id, reply := range replies {
		var template *Template
		if fields := reply.Val(); len(fields) > 0 {
			template = NewTemplate(&recordv1.OrganisationTemplate{})
			err = record.Unmarshal([]byte(fields["record"]), template.OrganisationTemplate)
			template.markStored(fields["revision"])
		} else {
			template, err = legacy[id].decode()
		}
		if err != nil {
			return nil, err
		}
		if template != nil {
			found[id] = template
		}
	}
	return found, nil
}

// templateSnapshot returns nil unless ref names a template's snapshot.
func (s *Store) templateSnapshot(ctx context.Context, ref *nodev1.SnapshotRef) (*recordv1.Snapshot, error) {
	found, err := s.Templates(ctx, ref.GetOrganisation(), ref.GetSessionId())
	if template := found[ref.GetSessionId()]; template != nil {
		for _, snapshot := range []*recordv1.TemplateSnapshot{template.GetDisk(), template.GetMemory()} {
			if snapshot != nil && snapshot.GetId() == ref.GetSnapshotId() {
				return template.Snapshot(snapshot), nil
			}
		}
	}
	return nil, err
}

// TemplateTags lists every NAME:TAG of a name, which must be valid and have no tag.
func (s *Store) TemplateTags(ctx context.Context, org, name string) ([]string, error) {
	return database.Get(ctx, func() (names []string, _ error) {
		scan := s.db.Redis.HScan(ctx, database.OrgKey(org, templateRefs), 0, name+":*", keysPerScan).Iterator()
		for pair := range slices.Chunk(slices.Collect(scan.Vals(ctx)), 2) {
			names = append(names, pair[0])
		}
		return names, scan.Err()
	})
}

// ListTemplates returns a page of an organisation's named templates, and the token of the next.
func (s *Store) ListTemplates(ctx context.Context, org string, query *coppicev1.ListTemplatesRequest, size int) ([]*Template, string, error) {
	read := func(ids []string) (map[string]*Template, error) { return s.Templates(ctx, org, ids...) }
	return listPage(ctx, s, database.OrgKey(org, templateIndex), query.GetPageToken(), size, read, func(template *Template) bool {
		return len(template.GetNames()) > 0 && hasLabels(template.GetLabels(), query.GetLabels())
	})
}

// DueTemplates reads the templates whose deadline or build lease expires before a time.
func (s *Store) DueTemplates(ctx context.Context, org string, before time.Time) (map[string]*Template, error) {
	ids, err := s.db.Due(ctx, database.OrgKey(org, templatesDue), before, 0)
	if err != nil {
		return nil, err
	}
	return s.Templates(ctx, org, ids...)
}

// UpdateTemplate reads a template and commits what change adds to a transaction. After a
// conflict, change is called again.
func (s *Store) UpdateTemplate(ctx context.Context, org, id string, change func(*Txn, *Template)) (*Template, error) {
	for {
		template, err := s.TemplateByID(ctx, org, id)
		if err != nil {
			return nil, err
		}
		txn := s.Begin(org)
		change(txn, template)
		if err := txn.Commit(ctx); !errors.Is(err, ErrConflict) {
			return template, err
		}
	}
}

// AddTemplateNode must be called before a node gets a copy of a template's snapshot, so that
// deleting the template removes the copy.
func (s *Store) AddTemplateNode(ctx context.Context, template *Template, node string) error {
	if slices.Contains(template.GetNodes(), node) {
		return nil
	}
	_, err := s.UpdateTemplate(ctx, template.GetOrganisation(), template.GetId(), func(txn *Txn, template *Template) {
		if slices.Contains(template.GetNodes(), node) {
			return
		}
		if template.Nodes = append(template.Nodes, node); template.legacy != nil {
			txn.putLegacyNodes(template)
		} else {
			txn.PutTemplate(template)
		}
	})
	return err
}

// PutTemplate writes a template; AwaitMigration must have returned. If a name moves, the template
// that loses it must be put before the one that gets it.
func (t *Txn) PutTemplate(template *Template) {
	// The clock keeps it growing after Redis has lost some writes.
	template.Serial = max(template.GetSerial()+1, uint64(time.Now().UnixMicro()))
	t.MarkBucketRecordStale(template.GetId())
	if template.revision == "" && template.legacy == nil {
		t.db.Do("ZADD", t.db.Key(templateIndex), 0, timeindex.Member(template.GetCreateTime().AsTime(), template.GetId()))
		// The quota limits builds. A template that is recovered or migrated comes back regardless.
		t.quotaChanges[template.GetId()] = quotaChange{after: &coppicev1.Resources{Templates: 1}, limited: template.GetLease() != nil}
	}
	t.setTemplateRefs(template, template.refs())
	t.PutTemplateLease(template)
}

// PutTemplateLease writes a template of which only the lease has changed. The bucket's copy of
// the record is left as it is.
func (t *Txn) PutTemplateLease(template *Template) {
	id := template.GetId()
	t.removeLegacyRecord(template)
	t.db.Guard(t.db.Key("template", id), "revision", template.revision)
	t.db.Do("HSET", t.db.Key("template", id), "revision", t.id, "record", t.db.Encode(template.OrganisationTemplate))
	t.db.AfterCommit(func() { template.markStored(t.id) })

	times := []time.Time{TimeOrNever(template.GetDeleteTime()), TimeOrNever(template.GetLease().GetExpireTime())}
	if due := slices.MinFunc(times, time.Time.Compare); due.Before(Never) {
		t.db.Do("ZADD", t.db.Key(templatesDue), due.UnixMilli(), id)
	} else {
		t.db.Do("ZREM", t.db.Key(templatesDue), id)
	}
}

// DeleteTemplate removes a template, and has its snapshots removed from the nodes and the bucket.
func (t *Txn) DeleteTemplate(template *Template) {
	id := template.GetId()
	t.removeLegacyRecord(template)
	t.db.Guard(t.db.Key("template", id), "revision", template.revision)
	t.db.Do("UNLINK", t.db.Key("template", id))
	t.db.Do("ZREM", t.db.Key(templateIndex), timeindex.Member(template.GetCreateTime().AsTime(), id))
	t.db.Do("ZREM", t.db.Key(templatesDue), id)
	t.setTemplateRefs(template, nil)
	t.quotaChanges[id] = quotaChange{before: &coppicev1.Resources{Templates: 1}}
	t.MarkBucketRecordStale(id)
	for _, node := range append([]string{InStorage}, template.GetNodes()...) {
		t.AddGarbage(node, template.SnapshotRef(""))
	}
}

func (t *Txn) setTemplateRefs(template *Template, refs []string) {
	for _, ref := range template.storedRefs {
		if !slices.Contains(refs, ref) {
			t.db.Do("HDEL", t.db.Key(templateRefs), ref)
		}
	}
	for _, ref := range refs {
		t.db.Do("HSET", t.db.Key(templateRefs), ref, template.GetId())
	}
}

// ReserveTemplateRef returns the template that has a name or a digest, or nil if none has. The
// transaction conflicts if that changes before it commits.
func (t *Txn) ReserveTemplateRef(ctx context.Context, ref string) (*Template, error) {
	key := t.db.Key(templateRefs)
	id, err := t.store.db.Field(ctx, key, ref)
	t.db.Guard(key, ref, id)
	if id == "" {
		return nil, err
	}
	found, err := t.store.Templates(ctx, t.org, id)
	return found[id], err
}
