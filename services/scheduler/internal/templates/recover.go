package templates

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/idempotency"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// Recover writes a template from the bucket to Redis, unless Redis has it. It does not get back
// a name that another template has taken since, and without any name it is deleted soon.
func (m *Manager) Recover(ctx context.Context, saved *recordv1.OrganisationTemplate) error {
	org := saved.GetOrganisation()
	if _, err := m.Store.TemplateByID(ctx, org, saved.GetId()); status.Code(err) != codes.NotFound {
		return err
	}
	return m.change(ctx, idempotency.NoKey(org), func(txn *store.Txn) error {
		// After a conflict, another call may have recovered it.
		if _, err := m.Store.TemplateByID(ctx, org, saved.GetId()); status.Code(err) != codes.NotFound {
			return err
		}
		template := store.NewTemplate(proto.CloneOf(saved))
		template.Lease = nil
		if template.GetPublished() {
			if err := m.checkSnapshots(ctx, template); err != nil {
				return err
			}
			if err := dropTakenNames(ctx, txn, template); err != nil {
				return err
			}
		}
		if len(template.GetNames()) == 0 {
			unpublish(template)
		}
		txn.PutTemplate(template)
		return nil
	})
}

// checkSnapshots fails if the bucket lacks the template's disk. If it lacks only the memory, the
// template's sessions will boot.
func (m *Manager) checkSnapshots(ctx context.Context, template *store.Template) error {
	stored := func(snapshot *recordv1.TemplateSnapshot) (bool, error) {
		if snapshot == nil {
			return false, nil
		}
		found, err := m.Snapshots.Storage.Has(ctx, &snapshotterv1.HasRequest{Ref: snapshots.ImageRef(template.SnapshotRef(snapshot.GetId()))})
		return found.GetStored(), err
	}
	if found, err := stored(template.GetDisk()); err != nil {
		return err
	} else if !found {
		return errors.New("the template's disk is not in storage")
	}
	found, err := stored(template.GetMemory())
	if !found {
		template.Memory = nil
	}
	return err
}

// dropTakenNames removes the names that other templates have, or all names if one has the digest.
func dropTakenNames(ctx context.Context, txn *store.Txn, template *store.Template) error {
	if other, err := txn.ReserveTemplateRef(ctx, template.GetDigest()); other != nil || err != nil {
		template.Names = nil
		return err
	}
	for _, name := range template.GetNames() {
		other, err := txn.ReserveTemplateRef(ctx, name)
		if err != nil {
			return err
		}
		if other != nil {
			removeNames(template, name)
		}
	}
	return nil
}
