package garbage

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

const (
	renewEvery = 20 * time.Second
	// leaseTTL is how long after its last renewal a collector deletes a lease. If the upload is
	// still alive, or the clocks differ, that upload fails, but nothing stored is lost.
	leaseTTL = 2 * time.Minute
	// releaseTimeout is short, since a lease left behind only delays collection.
	releaseTimeout = 5 * time.Second
)

// Lease keeps collectors from deleting what an upload relies on.
type Lease struct {
	objects *bucket.Bucket
	key     string
	stop    context.CancelFunc
	stopped chan struct{}

	condemned map[bucket.Pack]bool
	// allCondemned is set if the collector's state is damaged, so that any pack may be condemned.
	allCondemned bool
}

// TakeLease must be called before an upload lists packs. The caller must release the lease.
func TakeLease(ctx context.Context, objects *bucket.Bucket, manifest string) (*Lease, error) {
	renewing, stop := context.WithCancel(ctx)
	lease := &Lease{
		objects: objects, key: bucket.Leases + rand.Text(),
		stop: stop, stopped: make(chan struct{}), condemned: map[bucket.Pack]bool{},
	}
	record := &storedv1.Lease{Manifest: manifest}
	object, err := seal.Encode(lease.key, record)
	if err == nil {
		_, err = objects.Put(ctx, lease.key, object)
	}
	go lease.keepRenewed(renewing, record)
	if err == nil {
		err = lease.readCondemned(ctx)
	}
	if err != nil {
		lease.Release()
		return nil, err
	}
	return lease, nil
}

func (l *Lease) readCondemned(ctx context.Context) error {
	state, _, err := readState(ctx, l.objects)
	if seal.IsDamaged(err) {
		l.allCondemned = true
		return nil
	}
	for _, pack := range state.GetPacks() {
		l.condemned[bucket.Pack(pack)] = true
	}
	return err
}

// Condemned reports whether the upload must not reuse a pack.
func (l *Lease) Condemned(pack bucket.Pack) bool {
	return l.allCondemned || l.condemned[pack]
}

func (l *Lease) keepRenewed(ctx context.Context, record *storedv1.Lease) {
	defer close(l.stopped)
	for rpc.Sleep(ctx, renewEvery) == nil {
		record.Renewals++
		if err := l.renew(ctx, record); err != nil && ctx.Err() == nil {
			slog.Warn("could not renew a lease", "manifest", record.GetManifest(), "error", err)
		}
	}
}

// renew writes conditionally, so that it cannot recreate a lease that a collector has deleted.
func (l *Lease) renew(ctx context.Context, record *storedv1.Lease) error {
	object, err := seal.Encode(l.key, record)
	if err != nil {
		return err
	}
	version, err := l.objects.Version(ctx, l.key)
	if err == nil {
		_, err = l.objects.Swap(ctx, l.key, version, object)
	}
	return err
}

// Check fails if a collector has deleted the lease. If it succeeds after the manifest was written,
// every collector sees that manifest before it deletes anything.
func (l *Lease) Check(ctx context.Context) error {
	_, err := l.objects.Version(ctx, l.key)
	if errors.Is(err, bucket.ErrAbsent) {
		return status.Errorf(codes.Unavailable, "the upload stalled for over %v, or the hosts' clocks differ by that much: try again", leaseTTL)
	}
	return err
}

// Release ends the lease.
func (l *Lease) Release() {
	l.stop()
	<-l.stopped
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	if err := l.objects.Delete(ctx, l.key); err != nil {
		slog.Warn("could not release a lease, which will expire", "key", l.key, "error", err)
	}
}

// waitForLeases returns once every lease that exists now has been released or has expired.
func waitForLeases(ctx context.Context, objects *bucket.Bucket) (err error) {
	var awaited map[string]bool
	stopped := retry.Do(ctx, retry.Backoff{First: 50 * time.Millisecond, Max: 2 * time.Second, Multiplier: 2}, func(func()) bool {
		awaited, err = liveLeases(ctx, objects, awaited)
		return err == nil && len(awaited) > 0
	})
	return cmp.Or(err, stopped)
}

// liveLeases deletes the expired leases, and returns the others. If among is not nil, it returns only those in it.
func liveLeases(ctx context.Context, objects *bucket.Bucket, among map[string]bool) (map[string]bool, error) {
	live := map[string]bool{}
	var expired []string
	for lease, err := range objects.List(ctx, bucket.Leases) {
		switch {
		case err != nil:
			return nil, err
		case time.Since(lease.GetModifyTime().AsTime()) > leaseTTL:
			expired = append(expired, lease.GetKey())
		case among == nil || among[lease.GetKey()]:
			live[lease.GetKey()] = true
		}
	}
	return live, objects.Delete(ctx, expired...)
}
