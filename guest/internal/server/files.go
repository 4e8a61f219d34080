package server

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/guest/internal/files"
	"github.com/coppice/coppice/guest/internal/stream"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// walkPageBytes is the approximate size of one message of a walk.
const walkPageBytes = 64 << 10

func (s *Server) locate(location *coppicev1.Location) (files.Path, error) {
	return files.Locate(location, s.defaults.Load().User)
}

// OpenDownload opens a stream of a file or an archive.
func (s *Server) OpenDownload(_ context.Context, request *guestv1.OpenDownloadRequest) (*guestv1.OpenDownloadResponse, error) {
	path, err := s.locate(request.GetLocation())
	if err != nil {
		return nil, err
	}
	return &guestv1.OpenDownloadResponse{}, s.transfers.OpenDownload(path, request)
}

// OpenUpload opens a stream into a file or a directory.
func (s *Server) OpenUpload(_ context.Context, request *guestv1.OpenUploadRequest) (*guestv1.OpenUploadResponse, error) {
	path, err := s.locate(request.GetLocation())
	if err != nil {
		return nil, err
	}
	return &guestv1.OpenUploadResponse{}, s.transfers.OpenUpload(path, request)
}

// WriteFiles writes a batch of small files.
func (s *Server) WriteFiles(_ context.Context, request *guestv1.WriteFilesRequest) (*guestv1.WriteFilesResponse, error) {
	home, err := s.locate(&coppicev1.Location{Path: "~", User: request.GetUser(), Privileged: request.GetPrivileged()})
	if err != nil {
		return nil, err
	}
	// Only the count is remembered, since the paths may take a megabyte.
	written, _ := changeFiles(s, request.GetCallId(), func() (int, error) { return home.WriteAll(request.GetFiles(), request.GetAttributes()), nil })
	response := &guestv1.WriteFilesResponse{}
	for _, file := range request.GetFiles()[:min(written, len(request.GetFiles()))] {
		response.Paths = append(response.Paths, home.Resolve(file.GetPath()))
	}
	return response, nil
}

// OpenWatch opens a stream of a directory's changes.
func (s *Server) OpenWatch(_ context.Context, request *guestv1.OpenWatchRequest) (*guestv1.OpenWatchResponse, error) {
	path, err := s.locate(request.GetLocation())
	if err != nil {
		return nil, err
	}
	return &guestv1.OpenWatchResponse{}, s.transfers.OpenWatch(request.GetId(), path, request.GetRecursive())
}

// FlushWatch says how long a watch's output is once it has every earlier change.
func (s *Server) FlushWatch(ctx context.Context, request *guestv1.FlushWatchRequest) (*guestv1.FlushWatchResponse, error) {
	watch, done := s.transfers.Use(request.GetId())
	if watch != nil {
		defer done()
	}
	if watch == nil || watch.Flush == nil {
		return nil, status.Error(codes.NotFound, "the watch has ended")
	}
	err := watch.Flush(ctx)
	return &guestv1.FlushWatchResponse{Offset: watch.Output.Written()[stream.Stdout]}, err
}

// StatFile describes a path.
func (s *Server) StatFile(_ context.Context, request *guestv1.StatFileRequest) (*guestv1.StatFileResponse, error) {
	path, err := s.locate(request.GetLocation())
	if err != nil {
		return nil, err
	}
	path.WithAttributes = request.GetAttributes()
	file, err := path.Stat(request.GetFollowLink())
	return &guestv1.StatFileResponse{File: file}, err
}

// ListDirectory lists a directory.
func (s *Server) ListDirectory(_ context.Context, request *guestv1.ListDirectoryRequest) (*guestv1.ListDirectoryResponse, error) {
	path, err := s.locate(request.GetLocation())
	if err != nil {
		return nil, err
	}
	path.WithAttributes = request.GetAttributes()
	entries, next, err := s.lister.List(path, request.GetPageToken(), pageSize(request.GetPageSize()), pageBytes)
	return &guestv1.ListDirectoryResponse{Files: entries, NextPageToken: next}, err
}

// MakeDirectory makes a directory and its parents.
func (s *Server) MakeDirectory(_ context.Context, request *guestv1.MakeDirectoryRequest) (*guestv1.MakeDirectoryResponse, error) {
	return changeFiles(s, request.GetCallId(), func() (*guestv1.MakeDirectoryResponse, error) {
		path, err := s.locate(request.GetLocation())
		if err != nil {
			return nil, err
		}
		file, created, err := path.MakeDirectory()
		return &guestv1.MakeDirectoryResponse{File: file, Created: created}, err
	})
}

// MoveFile renames a path.
func (s *Server) MoveFile(_ context.Context, request *guestv1.MoveFileRequest) (*guestv1.MoveFileResponse, error) {
	return changeFiles(s, request.GetCallId(), func() (*guestv1.MoveFileResponse, error) {
		path, err := s.locate(request.GetLocation())
		if err != nil {
			return nil, err
		}
		file, err := path.Move(request.GetDestination())
		return &guestv1.MoveFileResponse{File: file}, err
	})
}

// RemoveFile removes a path.
func (s *Server) RemoveFile(_ context.Context, request *guestv1.RemoveFileRequest) (*guestv1.RemoveFileResponse, error) {
	return changeFiles(s, request.GetCallId(), func() (*guestv1.RemoveFileResponse, error) {
		path, err := s.locate(request.GetLocation())
		if err != nil {
			return nil, err
		}
		return &guestv1.RemoveFileResponse{}, path.Remove(request.GetRecursive())
	})
}

// WalkFiles streams a tree.
func (s *Server) WalkFiles(request *guestv1.WalkFilesRequest, stream grpc.ServerStreamingServer[guestv1.WalkFilesResponse]) error {
	path, err := s.locate(request.GetLocation())
	if err != nil {
		return err
	}
	page, size := &guestv1.WalkFilesResponse{}, 0
	err = path.Walk(string(request.GetAfterPath()), func(file *guestv1.WalkedFile) error {
		if page.Files, size = append(page.Files, file), size+proto.Size(file); size < walkPageBytes {
			return nil
		}
		full := page
		page, size = &guestv1.WalkFilesResponse{}, 0
		return stream.Send(full)
	})
	if err != nil || size == 0 {
		return err
	}
	return stream.Send(page)
}

// DigestFiles hashes files.
func (*Server) DigestFiles(ctx context.Context, request *guestv1.DigestFilesRequest) (*guestv1.DigestFilesResponse, error) {
	digests, err := files.Digest(ctx, request.GetPaths())
	return &guestv1.DigestFilesResponse{Digests: digests}, err
}
