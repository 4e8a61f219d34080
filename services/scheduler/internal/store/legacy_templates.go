package store

import (
	"context"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// In layout 1, a template was a suspended session with the field legacy_template, and its snapshots
// were that session's. The hash of names, the index and the quota's counter were as they are now.
// This file converts such a session, in Redis and in the bucket.

// isLegacyTemplate reports whether a session's record is really a template in layout 1.
func isLegacyTemplate(r *recordv1.Session) bool { return r.GetLegacyTemplate() != nil }

func convertLegacyTemplate(r *recordv1.Session, snapshots []*recordv1.Snapshot) *recordv1.OrganisationTemplate {
	convert := func(id string) *recordv1.TemplateSnapshot {
		for _, s := range snapshots {
			if s.GetSnapshot().GetId() == id {
				return &recordv1.TemplateSnapshot{Id: id, Node: s.GetNode(), Info: s.GetInfo(), CreateTime: s.GetSnapshot().GetCreateTime()}
			}
		}
		return nil
	}
	session, old := r.GetSession(), r.GetLegacyTemplate()
	template := &recordv1.OrganisationTemplate{
		Id: session.GetId(), Organisation: session.GetOrganisation(), Digest: session.GetTemplateDigest(), Names: old.GetNames(),
		Labels: session.GetLabels(), Size: session.GetSize(), Config: r.GetTemplate(),
		Disk: convert(old.GetDiskSnapshotId()), Memory: convert(old.GetWarmSnapshotId()), Nodes: r.GetNodes(), Published: old.GetPublished(),
		CreateTime: session.GetCreateTime(), DeleteTime: session.GetDeleteTime(), Serial: r.GetSerial(),
	}
	if r.GetLease() != nil {
		// Its scheduler has stopped by the time that it is migrated, so the lease has expired.
		template.Lease = &recordv1.BuildLease{ExpireTime: session.GetUpdateTime()}
	}
	return template
}

// TemplateInBucketRecord returns the template that a record from the bucket describes, in either
// format, or nil if it describes a session.
func TemplateInBucketRecord(r *recordv1.BucketRecord) *recordv1.OrganisationTemplate {
	switch {
	case r.GetTemplate() != nil:
		return r.GetTemplate()
	case isLegacyTemplate(r.GetSession()):
		return convertLegacyTemplate(r.GetSession(), r.GetSnapshots())
	default:
		return nil
	}
}

// legacyRecord is what a template was converted from.
type legacyRecord struct {
	session  *recordv1.Session
	revision string
}

type legacyReplies struct{ session, snapshots *redis.MapStringStringCmd }

func readLegacyTemplate(ctx context.Context, pipe redis.Pipeliner, org, id string) legacyReplies {
	return legacyReplies{pipe.HGetAll(ctx, database.OrgKey(org, "session", id)), pipe.HGetAll(ctx, database.OrgKey(org, "snapshots", id))}
}

// decode returns nil if there is no record, or if it is a real session's.
func (l legacyReplies) decode() (*Template, error) {
	fields, r := l.session.Val(), &recordv1.Session{}
	if len(fields) == 0 {
		return nil, nil
	}
	if err := record.Unmarshal([]byte(fields["record"]), r); err != nil || !isLegacyTemplate(r) {
		return nil, err
	}
	var snapshots []*recordv1.Snapshot
	for _, data := range l.snapshots.Val() {
		snapshot := &recordv1.Snapshot{}
		if err := record.Unmarshal([]byte(data), snapshot); err != nil {
			return nil, err
		}
		snapshots = append(snapshots, snapshot)
	}
	template := NewTemplate(convertLegacyTemplate(r, snapshots))
	template.storedRefs, template.legacy = template.refs(), &legacyRecord{r, fields["revision"]}
	return template, nil
}

// putLegacyNodes writes a template's nodes without migrating it, since a scheduler of the last
// release may still be using it.
func (t *Txn) putLegacyNodes(template *Template) {
	key, old := t.db.Key("session", template.GetId()), template.legacy
	old.session.Nodes = template.GetNodes()
	t.db.Guard(key, "revision", old.revision)
	t.db.Do("HSET", key, "revision", t.id, "record", t.db.Encode(old.session))
}

// removeLegacyRecord removes what a template has in layout 1, if anything.
func (t *Txn) removeLegacyRecord(template *Template) {
	if template.legacy == nil {
		return
	}
	id := template.GetId()
	t.db.Guard(t.db.Key("session", id), "revision", template.legacy.revision)
	for _, part := range []string{"session", "snapshots", "snapshot-names", "snapshot-order"} {
		t.db.Do("UNLINK", t.db.Key(part, id))
	}
	t.db.Do("ZREM", t.db.Key("due"), id)
	t.db.Do("ZREM", t.db.Key("leased"), id)
}

// migrateTemplates gives each of an organisation's legacy templates its own record. Each takes one
// transaction, so this can be interrupted, repeated, and run by several schedulers at once.
func (s *Store) migrateTemplates(ctx context.Context, org string) error {
	ids, err := s.indexedIDs(ctx, org, templateIndex)
	if err != nil {
		return err
	}
	for _, id := range ids {
		_, err := s.UpdateTemplate(ctx, org, id, func(txn *Txn, template *Template) {
			if template.legacy != nil {
				txn.PutTemplate(template)
			}
		})
		if err != nil && status.Code(err) != codes.NotFound {
			return err
		}
	}
	return nil
}
