package store

import (
	"context"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/templatename"
)

const cachedTemplates = 512

// templateCache holds what names and digests last led to. An entry may be stale, so each use compares
// its id and revision with those in Redis.
type templateCache struct {
	entries *lru.Cache[[2]string, *Template]
}

func newTemplateCache() templateCache {
	entries, _ := lru.New[[2]string, *Template](cachedTemplates) // It fails only for a size below one.
	return templateCache{entries}
}

// get returns a copy of an entry, or nil.
func (c templateCache) get(org, ref string) *Template {
	if template, found := c.entries.Get([2]string{org, ref}); found {
		return template.clone()
	}
	return nil
}

// put replaces an entry. A nil template removes it, as does one that has no revision to compare.
func (c templateCache) put(org, ref string, template *Template) {
	if template == nil || template.legacy != nil {
		c.entries.Remove([2]string{org, ref})
	} else {
		c.entries.Add([2]string{org, ref}, template.clone())
	}
}

func (t *Template) clone() *Template {
	clone := NewTemplate(proto.CloneOf(t.OrganisationTemplate))
	clone.markStored(t.revision)
	return clone
}

// isCurrent reports in one round trip whether ref still leads to this revision of a template.
func (s *Store) isCurrent(ctx context.Context, ref string, cached *Template) (bool, error) {
	return database.Get(ctx, func() (bool, error) {
		org, pipe := cached.GetOrganisation(), s.db.Redis.Pipeline()
		id := pipe.HGet(ctx, database.OrgKey(org, templateRefs), ref)
		revision := pipe.HGet(ctx, database.OrgKey(org, "template", cached.GetId()), "revision")
		_, err := pipe.Exec(ctx)
		return id.Val() == cached.GetId() && revision.Val() == cached.revision, err
	})
}

// Template is Store.Template. An optimistic transaction takes the template from the cache if it can.
func (t *Txn) Template(ctx context.Context, nameOrDigest string) (*Template, error) {
	if ref := templatename.Canonical(nameOrDigest); t.Optimistic {
		if cached := t.store.templates.get(t.org, ref); cached != nil {
			t.db.Guard(t.db.Key(templateRefs), ref, cached.GetId())
			t.db.Guard(t.db.Key("template", cached.GetId()), "revision", cached.revision)
			return cached, nil
		}
	}
	return t.store.Template(ctx, t.org, nameOrDigest)
}
