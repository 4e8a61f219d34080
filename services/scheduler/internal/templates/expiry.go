package templates

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	leaseRenewalInterval = 2 * time.Second
	// leaseLength is also the length of the grace period that follows it.
	leaseLength = 6 * time.Second
)

func newLease(now time.Time) *recordv1.BuildLease {
	return &recordv1.BuildLease{ExpireTime: timestamppb.New(now.Add(leaseLength))}
}

// renewLease keeps a draft from being deleted until ctx ends.
func (m *Manager) renewLease(ctx context.Context, org, id string) {
	for rpc.Sleep(ctx, leaseRenewalInterval) == nil {
		_, err := m.Store.UpdateTemplate(ctx, org, id, func(txn *store.Txn, template *store.Template) {
			if template.GetLease() != nil {
				template.Lease = newLease(time.Now())
				txn.PutTemplateLease(template)
			}
		})
		if status.Code(err) == codes.NotFound {
			return
		}
		if err != nil && ctx.Err() == nil {
			slog.Warn("could not renew the lease of a template's build", "template", id, "error", err)
		}
	}
}

// DeleteExpired deletes an organisation's templates whose deadline has come, and its abandoned drafts.
func (m *Manager) DeleteExpired(ctx context.Context, org string, now time.Time) error {
	due, failure := m.Store.DueTemplates(ctx, org, now)
	passed := func(planned *timestamppb.Timestamp) bool { return !store.TimeOrNever(planned).After(now) }
	for _, template := range due {
		txn, lease := m.Store.Begin(org), template.GetLease()
		switch {
		case passed(template.GetDeleteTime()), passed(lease.GetExpireTime()) && lease.GetInGracePeriod():
			txn.DeleteTemplate(template)
		case passed(lease.GetExpireTime()):
			// If Redis has been down, the build may be alive and about to renew its lease.
			template.Lease = newLease(now)
			template.Lease.InGracePeriod = true
			txn.PutTemplateLease(template)
		default:
			continue
		}
		// After a conflict, the next pass reads the newer record.
		if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
			failure = errors.Join(failure, err)
		}
	}
	return failure
}
