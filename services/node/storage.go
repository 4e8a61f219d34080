package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/server"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	storageRetry = 2 * time.Second
	// The snapshotter can be restarted with other settings.
	describeEvery = 30 * time.Second
)

// importTemplates returns the templates that the node offers, by name.
func importTemplates(vol *volume.Volume, settings config.Node) (map[string]*nodev1.Template, error) {
	if settings.BaseImage == "" {
		return nil, nil
	}
	stat, err := os.Stat(settings.BaseImage)
	if err != nil {
		return nil, fmt.Errorf("node.base_image: %w", err)
	}
	base := &nodev1.Template{Env: baseimage.Env, User: baseimage.User, Workdir: baseimage.Workdir, CreateTime: timestamppb.New(stat.ModTime())}
	if base.Digest, err = vol.Import(settings.BaseImage, fmt.Appendf(nil, "%q %q %q", base.GetEnv(), base.GetUser(), base.GetWorkdir())); err != nil {
		return nil, fmt.Errorf("node.base_image: %w", err)
	}
	return map[string]*nodev1.Template{"base": base}, nil
}

// watchStorage stores the node's runtime and templates, so that the first suspend does not
// wait for that. In a fleet they are offered only then, since other nodes will fetch
// them, and the node goes on saying which storage it has.
func watchStorage(ctx context.Context, api *server.Server, source *images.Images, templates map[string]*nodev1.Template, inFleet bool) {
	var known string
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; wait = describeEvery {
		if known = awaitStorage(ctx, api, source, templates, known, inFleet); !inFleet {
			return
		}
	}
}

// awaitStorage returns the storage's id once it has the templates, as that of known has.
func awaitStorage(ctx context.Context, api *server.Server, source *images.Images, templates map[string]*nodev1.Template, known string, inFleet bool) string {
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; wait = min(2*wait+storageRetry, describeEvery) {
		described, err := source.Snapshotter.Describe(ctx, &snapshotterv1.DescribeRequest{})
		if err == nil && described.GetStorageId() != known {
			err = source.StoreRuntime(ctx)
		}
		for _, template := range templates {
			if err == nil && described.GetStorageId() != known {
				err = source.StoreTemplate(ctx, template.GetDigest())
			}
		}
		if err == nil {
			api.Learn(func(f *server.Facts) {
				f.StorageID, f.StorageProblem, f.Templates = described.GetStorageId(), "", templates
			})
			return described.GetStorageId()
		}
		if ctx.Err() == nil {
			slog.Warn("could not use the storage", "error", err)
		}
		if inFleet && known == "" {
			api.Learn(func(f *server.Facts) {
				f.StorageProblem = "its storage does not work: " + status.Convert(err).Message()
			})
		}
	}
	return known
}
