// Package erasure removes what a deleted organisation has in Redis, the vault and the bucket.
//
// The organisation is marked as deleted before anything is removed, and every step is
// idempotent. So any scheduler can finish an erasure that another has left half done.
package erasure

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	checkEvery = 5 * time.Second
	// secondPassAfter is longer than any write that was in progress at the deletion, and than
	// the five minutes by which a vault's listings may lag.
	secondPassAfter = 10 * time.Minute
	passTimeout     = 10 * time.Minute
)

// Eraser erases deleted organisations.
type Eraser struct {
	Store   *store.Store
	Keys    credentialsv1.KeyServiceClient
	Storage snapshotterv1.SnapshotterServiceClient
}

// Run erases whatever is due, until ctx ends.
func (e Eraser) Run(ctx context.Context) {
	perorg.Loop{Doing: "erase a deleted organisation", Every: checkEvery, List: e.Store.Queues.Erasures.Due, Pass: e.Erase}.Run(ctx)
}

// Erase makes the first or second pass over a deleted organisation, if one is due.
func (e Eraser) Erase(ctx context.Context, org string) error {
	ctx, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	old, err := e.Store.Organisation(ctx, org)
	if err != nil || !due(old) {
		return err
	}
	if err := e.pass(ctx, org); err != nil {
		return err
	}
	r := proto.CloneOf(old)
	r.Erased, r.EraseTime = old.GetEraseTime() != nil, cmp.Or(old.GetEraseTime(), timestamppb.Now())
	txn := e.Store.Begin(org)
	txn.PutOrganisation(old, r)
	if err := txn.Commit(ctx); !errors.Is(err, store.ErrConflict) {
		return err
	}
	return nil // Another scheduler has done the same pass.
}

func due(r *recordv1.Organisation) bool {
	return r.GetDeleted() && !r.GetErased() && time.Since(r.GetEraseTime().AsTime()) > secondPassAfter
}

// pass continues after a failure, so that an outage of one store leaves nothing in the others.
func (e Eraser) pass(ctx context.Context, org string) error {
	keys := e.Store.Keys.RemoveAll(ctx, org)
	_, vault := e.Keys.EraseOrganisation(ctx, &credentialsv1.EraseOrganisationRequest{Organisation: org})
	var records error
	if keys == nil && vault == nil {
		// The records go last, since they are needed to find the API keys and the secrets' values.
		records = e.Store.EraseRecords(ctx, org)
	}
	_, bucket := e.Storage.EraseOrganisation(ctx, &snapshotterv1.EraseOrganisationRequest{Organisation: org})
	return cmp.Or(keys, vault, records, bucket)
}
