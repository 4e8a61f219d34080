package bucketrecord

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/coppice/coppice/internal/rpc"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	// tombstoneTTL is far longer than the write of a record can be delayed.
	tombstoneTTL = 24 * time.Hour
	sweepEvery   = 6 * time.Hour
	// Only objects up to this size are read to see whether they are tombstones.
	maxTombstoneSize = 64
)

// SweepTombstones removes old tombstones from time to time, until ctx ends.
func (s Server) SweepTombstones(ctx context.Context) {
	for rpc.Sleep(ctx, sweepEvery) == nil {
		if err := s.sweep(ctx, time.Now().Add(-tombstoneTTL)); err != nil && ctx.Err() == nil {
			slog.Warn("could not remove old tombstones", "error", err)
		}
	}
}

func (s Server) sweep(ctx context.Context, before time.Time) error {
	var old []string
	for found, err := range s.Objects.List(ctx, bucket.Sessions) {
		if err != nil {
			return err
		}
		if found.GetSize() > maxTombstoneSize || found.GetModifyTime().AsTime().After(before) {
			continue
		}
		object, _, err := seal.Get(ctx, s.Objects, found.GetKey())
		if err != nil && !errors.Is(err, bucket.ErrAbsent) {
			return err
		}
		var head storedv1.EntryHead
		if seal.Decode(found.GetKey(), object, &head) == nil && head.GetTombstone() {
			old = append(old, found.GetKey())
		}
	}
	return s.Objects.Delete(ctx, old...)
}
