package server

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/ext4"
	"github.com/coppice/coppice/services/node/internal/layers"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// CopySnapshot implements nodev1.SandboxServiceServer.
func (s *Server) CopySnapshot(ctx context.Context, req *nodev1.CopySnapshotRequest) (*nodev1.CopySnapshotResponse, error) {
	if err := s.Host.Volume.CheckFreeSpace(); err != nil {
		return nil, err
	}
	response := &nodev1.CopySnapshotResponse{Scrubbed: req.GetScrub()}
	err := s.Images.UseSnapshot(ctx, req.GetFrom(), req.GetTemplateDigest(), func(from volume.Image, info *nodev1.SnapshotInfo) error {
		if req.GetScrub() && info.GetGuestKernel() {
			return status.Error(codes.FailedPrecondition, "a guest's kernel has written the disk, so the host must not parse it")
		}
		if response.Info, info.VolumeId = info, s.Host.Volume.ID; req.GetDiskOnly() || req.GetScrub() {
			info.Compatibility, info.RuntimeDigest = nil, ""
		}
		return s.Host.Volume.Build(s.Host.Volume.Snapshot(req.GetTo().GetSessionId(), req.GetTo().GetSnapshotId()), func(staged volume.Image) error {
			if len(info.GetCompatibility()) > 0 {
				if err := s.Host.Volume.CloneMemory(from, staged); err != nil {
					return err
				}
			}
			if info.GetRuntimeDigest() != "" {
				if err := s.Host.Volume.CloneRuntime(from, staged); err != nil {
					return err
				}
			}
			if err := s.Host.Volume.CloneDisk(from, staged); err != nil {
				return err
			}
			if req.GetScrub() {
				if err := growAndScrub(ctx, staged, info, req.GetDiskBytes()); err != nil {
					return err
				}
			}
			return staged.WriteInfo(info)
		})
	})
	return response, err
}

func growAndScrub(ctx context.Context, staged volume.Image, info *nodev1.SnapshotInfo, diskBytes uint64) error {
	if diskBytes > info.GetSize().GetDiskBytes() {
		if err := staged.Resize(ctx, diskBytes); err != nil {
			return err
		}
		info.Size.DiskBytes = diskBytes
	}
	return staged.Scrub(ctx)
}

// ImportSnapshot implements nodev1.SandboxServiceServer.
func (s *Server) ImportSnapshot(stream grpc.ClientStreamingServer[nodev1.ImportSnapshotRequest, nodev1.ImportSnapshotResponse]) error {
	header, err := stream.Recv()
	if err != nil {
		return err
	}
	size, ref := header.GetSize(), header.GetSnapshot()
	info := &nodev1.SnapshotInfo{Size: size, TemplateDigest: header.GetTemplate().GetDigest(), Time: timestamppb.Now(), VolumeId: s.Host.Volume.ID}
	unpack := func(disk *ext4.Writer) error {
		tree, err := layers.NewTree(disk, header.GetTemplate().GetWorkdir(), size.GetDiskBytes(), s.Host.Volume.CheckFreeSpace)
		for err == nil {
			var first *nodev1.ImportSnapshotRequest
			if first, err = stream.Recv(); errors.Is(err, io.EOF) {
				return nil
			} else if err == nil {
				err = tree.Apply(&layerReader{stream: stream, part: first})
			}
		}
		return err
	}
	err = s.Host.Volume.Build(s.Host.Volume.Snapshot(ref.GetSessionId(), ref.GetSnapshotId()), func(staged volume.Image) error {
		if err := staged.Format(stream.Context(), size.GetDiskBytes(), unpack); err != nil {
			return err
		}
		return staged.WriteInfo(info)
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(&nodev1.ImportSnapshotResponse{Info: info})
}

// layerReader reads the data of one layer from an ImportSnapshot stream.
type layerReader struct {
	stream grpc.ClientStreamingServer[nodev1.ImportSnapshotRequest, nodev1.ImportSnapshotResponse]
	part   *nodev1.ImportSnapshotRequest
}

func (l *layerReader) Read(p []byte) (int, error) {
	for len(l.part.GetData()) == 0 {
		if l.part.GetEndOfLayer() {
			return 0, io.EOF
		}
		next, err := l.stream.Recv()
		if errors.Is(err, io.EOF) {
			err = status.Error(codes.InvalidArgument, "the stream ended in the middle of a layer")
		}
		if err != nil {
			return 0, err
		}
		l.part = next
	}
	n := copy(p, l.part.GetData())
	l.part.Data = l.part.GetData()[n:]
	return n, nil
}
