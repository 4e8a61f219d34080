// Package images moves templates and snapshots between the node's volume and
// object storage, through the snapshotter.
package images

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/runtimes"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// retryTimeout is long enough for a restart of the snapshotter or of a service that it needs.
const retryTimeout = 10 * time.Second

// Images gives access to templates and snapshots, whether they are local or in object storage.
type Images struct {
	NodeID      string
	Volume      *volume.Volume
	Runtimes    *runtimes.Store
	Snapshotter snapshotterv1.SnapshotterServiceClient

	// TemplateFetches counts the templates that were downloaded.
	TemplateFetches atomic.Uint64

	// transfers makes concurrent callers share one transfer of an image.
	transfers     singleflight.Group
	runtimeStored atomic.Bool

	mu sync.Mutex
	// pins counts the callers that need each image to stay on the node.
	pins map[volume.Image]int
}

// Template returns a template's image, fetching it if the node lacks it.
func (i *Images) Template(ctx context.Context, digest string) (volume.Image, error) {
	if image := i.Volume.Template(digest); image.Exists() {
		return image, nil
	}
	return i.Volume.Template(digest), i.fetch(ctx, i.template(digest), nil, func() { i.TemplateFetches.Add(1) })
}

// UseSnapshot calls use with a snapshot's image and description, fetching the snapshot if
// the node lacks it. The snapshot is not evicted during the call.
func (i *Images) UseSnapshot(ctx context.Context, ref *nodev1.SnapshotRef, templateDigest string, use func(volume.Image, *nodev1.SnapshotInfo) error) error {
	image := i.Volume.Snapshot(ref.GetSessionId(), ref.GetSnapshotId())
	defer i.pin(image)()
	if image.Exists() {
		_ = i.Volume.TouchCached(ref.GetSessionId(), ref.GetSnapshotId()) // It may not be stored yet.
	} else if err := i.fetchSnapshot(ctx, ref, templateDigest); err != nil {
		return rpc.Wrap(err, "fetch snapshot "+ref.GetSnapshotId())
	}
	info, err := image.Info()
	if err != nil {
		return err
	}
	return use(image, info)
}

// fetchSnapshot fetches the template first, so that its sessions share the template's blocks
// and do not each download them.
func (i *Images) fetchSnapshot(ctx context.Context, ref *nodev1.SnapshotRef, templateDigest string) error {
	if _, err := i.Template(ctx, templateDigest); err != nil && status.Code(err) != codes.NotFound && status.Code(err) != codes.DataLoss {
		return err
	}
	return i.fetch(ctx, i.snapshot(ref), append(append(i.latestCachedSibling(ref), i.template(templateDigest)), i.runtime()...), func() { i.markCached(ref) })
}

// StoreTemplate uploads a template, so that snapshots do not need to upload its content.
func (i *Images) StoreTemplate(ctx context.Context, digest string) error {
	return i.store(ctx, &snapshotterv1.StoreRequest{Image: i.template(digest)})
}

// StoreSnapshot uploads a snapshot that is on the node.
func (i *Images) StoreSnapshot(ctx context.Context, req *nodev1.StoreSnapshotRequest) error {
	ref := req.GetSnapshot()
	image := i.Volume.Snapshot(ref.GetSessionId(), ref.GetSnapshotId())
	defer i.pin(image)()
	if !image.Exists() {
		// An earlier call whose response was lost may have stored it, and it may have been evicted since.
		if stored, err := i.Snapshotter.Has(ctx, &snapshotterv1.HasRequest{Ref: i.snapshot(ref).GetRef()}); err != nil || stored.GetStored() {
			return err
		}
		return status.Errorf(codes.NotFound, "snapshot %s is not on its node", ref.GetSnapshotId())
	}
	info, err := image.Info()
	if err != nil {
		return err
	}
	local := i.latestCachedSibling(ref)
	for _, relative := range req.GetRelatives() {
		local = append(local, i.snapshot(relative))
	}
	if digest := info.GetTemplateDigest(); i.Volume.Template(digest).Exists() {
		if err := i.StoreTemplate(ctx, digest); err != nil {
			return err
		}
		local = append(local, i.template(digest))
	}
	if info.GetRuntimeDigest() != "" {
		if !i.runtimeStored.Load() {
			if err := i.StoreRuntime(ctx); err != nil {
				return err
			}
		}
		local = append(local, i.runtime()...)
	}
	err = i.store(ctx, &snapshotterv1.StoreRequest{Image: i.snapshot(ref), Relatives: local, Background: req.GetBackground()})
	if !image.Exists() {
		return status.Errorf(codes.NotFound, "snapshot %s was removed while it was being stored", ref.GetSnapshotId())
	}
	if err == nil {
		i.markCached(ref)
	}
	return err
}

// DeleteSnapshots removes one snapshot, or all of a session's, locally and in storage. It
// fails with Aborted if a transfer is in progress, because that could bring a snapshot back.
func (i *Images) DeleteSnapshots(ctx context.Context, ref *nodev1.SnapshotRef) error {
	target := i.Volume.Snapshot(ref.GetSessionId(), ref.GetSnapshotId())
	if err := i.Volume.Remove(target); err != nil {
		return err
	}
	mayUpload := i.inUse(target)
	_, err := i.Snapshotter.Delete(rpc.WithControlPlane(ctx, rpc.IncomingControlPlane(ctx)), &snapshotterv1.DeleteRequest{Ref: i.snapshot(ref).GetRef()})
	// Check again, because a fetch could have begun until the delete in storage finished.
	if err == nil && (mayUpload || i.inUse(target) || target.Exists()) {
		return stillInUse(ref.GetSessionId())
	}
	return err
}

// Purge removes sessions' snapshots from the node, but not from storage.
func (i *Images) Purge(ctx context.Context, sessionIDs []string) (err error) {
	for _, id := range sessionIDs {
		// Stop if the caller has given up: the organisation's key may have been restored since.
		if ctx.Err() != nil {
			return status.FromContextError(ctx.Err()).Err()
		}
		all := i.Volume.Snapshot(id, "")
		if i.inUse(all) {
			err = stillInUse(id)
		}
		if all.Exists() {
			err = cmp.Or(i.Volume.Remove(all), err)
		}
	}
	return err
}

func stillInUse(sessionID string) error {
	return status.Errorf(codes.Aborted, "a snapshot of session %s is still in use", sessionID)
}

func (i *Images) template(digest string) *snapshotterv1.LocalImage {
	return &snapshotterv1.LocalImage{
		Ref: &snapshotterv1.ImageRef{Name: path.Join("templates", digest)},
		Dir: string(i.Volume.Template(digest)),
	}
}

func (i *Images) snapshot(ref *nodev1.SnapshotRef) *snapshotterv1.LocalImage {
	return &snapshotterv1.LocalImage{
		Ref: &snapshotterv1.ImageRef{Organisation: ref.GetOrganisation(), Name: path.Join("sessions", ref.GetSessionId(), ref.GetSnapshotId())},
		Dir: string(i.Volume.Snapshot(ref.GetSessionId(), ref.GetSnapshotId())),
	}
}

func (i *Images) store(ctx context.Context, req *snapshotterv1.StoreRequest) error {
	// The key includes the priority, so that a waiting caller never joins a slow background upload.
	return i.transfer(ctx, fmt.Sprint("store ", req.GetImage().GetDir(), req.GetBackground()), func(ctx context.Context) error {
		defer i.pin(volume.Image(req.GetImage().GetDir()))()
		_, err := i.Snapshotter.Store(ctx, req)
		return err
	})
}

// fetch downloads an image and then calls onFetched, even if its caller has given up.
func (i *Images) fetch(ctx context.Context, image *snapshotterv1.LocalImage, relatives []*snapshotterv1.LocalImage, onFetched func()) error {
	target := volume.Image(image.GetDir())
	return i.transfer(ctx, "fetch "+image.GetDir(), func(ctx context.Context) error {
		defer i.pin(target)()
		if target.Exists() {
			return nil
		}
		err := i.Volume.Build(target, func(staged volume.Image) error {
			into := &snapshotterv1.LocalImage{Ref: image.GetRef(), Dir: string(staged)}
			_, err := i.Snapshotter.Fetch(ctx, &snapshotterv1.FetchRequest{Image: into, Relatives: relatives, FinalDir: image.GetDir()})
			return err
		})
		if err == nil {
			onFetched()
		}
		return err
	})
}

// transfer runs move to completion, even if the callers that share it give up.
func (i *Images) transfer(ctx context.Context, key string, move func(context.Context) error) error {
	done := i.transfers.DoChan(key, func() (any, error) {
		ctx := context.WithoutCancel(ctx)
		err := retry.WhileUnavailable(ctx, retryTimeout, func() error { return move(ctx) })
		if status.Code(err) == codes.Unavailable {
			// The scheduler would take Unavailable to mean that this node is unreachable.
			err = status.Errorf(codes.Aborted, "storage cannot be reached, so try again later: %s", status.Convert(err).Message())
		}
		return nil, err
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}
