package images

import (
	"context"
	"path"
	"regexp"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

var invalidNameChars = regexp.MustCompile(`[^A-Za-z0-9-]`)

// StoreRuntime uploads the installed runtime build in place of the node's previous one, so
// that snapshots share its chunks and do not upload it again. Deleting the previous image
// breaks no snapshot, because a chunk is kept for as long as any image refers to it.
func (i *Images) StoreRuntime(ctx context.Context) error {
	for _, image := range i.runtime() {
		err := i.transfer(ctx, "store the runtime", func(ctx context.Context) error {
			found, err := i.Snapshotter.Has(ctx, &snapshotterv1.HasRequest{Ref: image.GetRef()})
			if err == nil && !found.GetStored() {
				_, err = i.Snapshotter.Delete(ctx, &snapshotterv1.DeleteRequest{Ref: &snapshotterv1.ImageRef{Name: path.Dir(image.GetRef().GetName())}})
			}
			if err == nil {
				_, err = i.Snapshotter.Store(ctx, &snapshotterv1.StoreRequest{Image: image})
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	i.runtimeStored.Store(true)
	return nil
}

// runtime returns the image, if any, of the installed build.
func (i *Images) runtime() []*snapshotterv1.LocalImage {
	digest := i.Runtimes.Installed
	if digest == "" {
		return nil
	}
	return []*snapshotterv1.LocalImage{{
		Ref: &snapshotterv1.ImageRef{Name: path.Join("runtimes", invalidNameChars.ReplaceAllString(i.NodeID, "-"), digest)},
		Dir: string(i.Runtimes.Image(digest)),
	}}
}
