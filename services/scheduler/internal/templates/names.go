package templates

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/templatename"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	maxNames = 100
	// deletionDelay is how long a template outlives its last name, so that creates that have found it can finish.
	deletionDelay = 10 * time.Minute
)

// change commits what plan adds to a transaction, and calls plan again after a conflict.
func (m *Manager) change(ctx context.Context, key idempotency.Key, plan func(*store.Txn) error) error {
	if err := m.Store.AwaitMigration(ctx); err != nil {
		return err
	}
	_, err := idempotency.Do(ctx, m.Store, key,
		func(txn *store.Txn, _ *recordv1.Receipt) error { return plan(txn) },
		func(txn *store.Txn) error { return txn.Commit(ctx) })
	return err
}

// publish gives a draft its digest and its name. If a template has that digest already, it gets the name instead.
func (m *Manager) publish(ctx context.Context, draft *store.Template, digest string, spec *coppicev1.TemplateSpec) (*coppicev1.Template, error) {
	org := draft.GetOrganisation()
	var template *store.Template
	err := m.change(ctx, idempotency.NoKey(org), func(txn *store.Txn) (err error) {
		if template, err = txn.ReserveTemplateRef(ctx, digest); err != nil {
			return err
		}
		if template == nil {
			if template, err = m.Store.TemplateByID(ctx, org, draft.GetId()); err != nil {
				return err
			}
			template.Digest, template.Published, template.Lease, template.DeleteTime = digest, true, nil, spec.GetDeleteTime()
		} else if store.TimeOrNever(spec.GetDeleteTime()).After(store.TimeOrNever(template.GetDeleteTime())) {
			template.DeleteTime = spec.GetDeleteTime()
		}
		template.Labels = spec.GetLabels()
		return addName(ctx, txn, template, spec.GetName())
	})
	if err != nil {
		return nil, err
	}
	return m.describe(template), m.Snapshots.PersistRecord(ctx, org, template.GetId())
}

// Tag points a name at a template, which then no longer has a deadline.
func (m *Manager) Tag(ctx context.Context, org string, req *coppicev1.TagTemplateRequest) (*coppicev1.Template, error) {
	if err := templatename.Check(req.GetName()); err != nil {
		return nil, err
	}
	var template *store.Template
	err := m.change(ctx, idempotency.NoKey(org), func(txn *store.Txn) (err error) {
		if template, err = m.Store.Template(ctx, org, req.GetTemplate()); err != nil {
			return err
		}
		if template.BuiltIn() {
			return status.Errorf(codes.InvalidArgument, "the template %q is built in, and cannot be given another name: build a template from it", templatename.Base)
		}
		template.DeleteTime = nil
		return addName(ctx, txn, template, req.GetName())
	})
	if err != nil {
		return nil, err
	}
	return m.describe(template), nil
}

// addName writes a template with one more name, which it takes from any template that has it.
func addName(ctx context.Context, txn *store.Txn, template *store.Template, name string) error {
	name = templatename.Canonical(name)
	previous, err := txn.ReserveTemplateRef(ctx, name)
	if err != nil {
		return err
	}
	if !slices.Contains(template.GetNames(), name) {
		if len(template.GetNames()) >= maxNames {
			return status.Errorf(codes.ResourceExhausted, "the template has %d names, which is the limit: delete some", maxNames)
		}
		if previous != nil {
			// If this was its last name, its digest still works until it is deleted. It keeps any
			// deadline that it has, since a build's cached step is meant to last until then.
			if removeNames(previous, name); len(previous.GetNames()) == 0 && previous.GetDeleteTime() == nil {
				deleteSoon(previous)
			}
			txn.PutTemplate(previous)
		}
		template.Names = append(template.Names, name)
	}
	txn.PutTemplate(template)
	return nil
}

func removeNames(template *store.Template, names ...string) {
	template.Names = slices.DeleteFunc(slices.Clone(template.GetNames()), func(name string) bool { return slices.Contains(names, name) })
}

func deleteSoon(template *store.Template) {
	template.DeleteTime = timestamppb.New(time.Now().Add(deletionDelay))
}

// unpublish hides a template from callers at once, and has it deleted soon.
func unpublish(template *store.Template) {
	template.Names, template.Published = nil, false
	deleteSoon(template)
}

// Delete removes one NAME:TAG, every tag of a NAME, or every name of the template with a digest.
func (m *Manager) Delete(ctx context.Context, org string, req *coppicev1.DeleteTemplateRequest) error {
	return m.change(ctx, idempotency.KeyOf(org, req), func(txn *store.Txn) error {
		refs, err := m.refsToDelete(ctx, org, req.GetTemplate())
		if err != nil {
			return err
		}
		done := map[string]bool{}
		for _, ref := range refs {
			template, err := m.Store.OwnTemplate(ctx, org, ref)
			if err != nil {
				return err
			}
			if done[template.GetId()] {
				continue
			}
			done[template.GetId()] = true
			if removeNames(template, refs...); len(template.GetNames()) == 0 || ref == template.GetDigest() {
				unpublish(template)
			}
			txn.PutTemplate(template)
		}
		return nil
	})
}

func (m *Manager) refsToDelete(ctx context.Context, org, wanted string) ([]string, error) {
	if !strings.HasPrefix(wanted, templatename.DigestPrefix) {
		if err := templatename.Check(wanted); err != nil {
			return nil, err
		}
	}
	if !strings.Contains(wanted, ":") {
		if tags, err := m.Store.TemplateTags(ctx, org, wanted); len(tags) > 0 || err != nil {
			return tags, err
		}
	}
	return []string{templatename.Canonical(wanted)}, nil
}
