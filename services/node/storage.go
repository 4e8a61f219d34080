package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/node/internal/heartbeat"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	storageRetry = 2 * time.Second
	// The storage is checked again periodically, because the snapshotter may restart with other settings.
	storageCheckInterval = 30 * time.Second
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
	base := &nodev1.Template{Env: baseimage.Env, User: baseimage.User, Workdir: baseimage.Workdir, Architecture: arch.Native, CreateTime: timestamppb.New(stat.ModTime())}
	if base.Digest, err = vol.Import(settings.BaseImage, fmt.Appendf(nil, "%q %q %q", base.GetEnv(), base.GetUser(), base.GetWorkdir())); err != nil {
		return nil, fmt.Errorf("node.base_image: %w", err)
	}
	return map[string]*nodev1.Template{"base": base}, nil
}

// watchStorage uploads the node's runtime build and templates, so that the first suspend does
// not have to. A fleet node offers its templates only after that, because other nodes will
// fetch them. It also keeps checking which storage its snapshotter uses.
func watchStorage(ctx context.Context, reporter *heartbeat.Reporter, imageStore *images.Images, templates map[string]*nodev1.Template, inFleet bool) {
	var known string
	for wait := time.Duration(0); rpc.Sleep(ctx, wait) == nil; wait = storageCheckInterval {
		if known = awaitStorage(ctx, reporter, imageStore, templates, known, inFleet); !inFleet {
			return
		}
	}
}

// awaitStorage waits until the storage has the runtime build and the templates, and returns the
// storage's id. The storage with the id known already has them.
func awaitStorage(ctx context.Context, reporter *heartbeat.Reporter, imageStore *images.Images, templates map[string]*nodev1.Template, known string, inFleet bool) string {
	_ = retry.Do(ctx, retry.Backoff{First: storageRetry, Max: storageCheckInterval, Multiplier: 2}, func(func()) bool {
		described, err := imageStore.Snapshotter.Describe(ctx, &snapshotterv1.DescribeRequest{})
		if err == nil && described.GetStorageId() != known {
			err = imageStore.StoreRuntime(ctx)
		}
		for _, template := range templates {
			if err == nil && described.GetStorageId() != known {
				err = imageStore.StoreTemplate(ctx, template.GetDigest())
			}
		}
		if err == nil {
			reporter.UpdateInfo(func(info *heartbeat.NodeInfo) {
				info.StorageID, info.StorageProblem, info.Templates = described.GetStorageId(), "", templates
			})
			known = described.GetStorageId()
			return false
		}
		if ctx.Err() == nil {
			slog.Warn("could not use the storage", "error", err)
		}
		if inFleet && known == "" {
			reporter.UpdateInfo(func(info *heartbeat.NodeInfo) {
				info.StorageProblem = "its storage does not work: " + status.Convert(err).Message()
			})
		}
		return true
	})
	return known
}
