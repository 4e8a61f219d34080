package envd

import (
	"cmp"
	"context"
	"io/fs"
	"path"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	envdv1 "github.com/coppice/coppice/proto/coppice/envd/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// metadataPrefix begins the names of the extended attributes that hold a file's metadata.
const metadataPrefix = "e2b."

var kinds = map[coppicev1.FileType]struct {
	name envdv1.FileType
	bits fs.FileMode
}{
	coppicev1.FileType_FILE_TYPE_FILE:      {envdv1.FileType_FILE_TYPE_FILE, 0},
	coppicev1.FileType_FILE_TYPE_DIRECTORY: {envdv1.FileType_FILE_TYPE_DIRECTORY, fs.ModeDir},
	coppicev1.FileType_FILE_TYPE_SYMLINK:   {envdv1.FileType_FILE_TYPE_SYMLINK, fs.ModeSymlink},
}

// fileOptions gives the permissions of E2B's daemon, which runs as root but makes the user the
// owner of new files.
func (c call) fileOptions() client.TransferOptions {
	return client.TransferOptions{User: c.user, Privileged: true}
}

// locate treats an empty path as the default directory.
func (c call) locate(name string) *coppicev1.Location {
	return c.fileOptions().Locate(cmp.Or(c.resolve(name), c.directory()))
}

func (s *Server) statFile(ctx context.Context, c call, name string, followLink bool) (*coppicev1.FileInfo, error) {
	found, err := s.api.Files.StatFile(ctx, &coppicev1.StatFileRequest{Session: c.GetId(), Location: c.locate(name), FollowLink: followLink, Attributes: true})
	return found.GetFile(), err
}

func (s *Server) entryOf(ctx context.Context, c call, file *coppicev1.FileInfo) *envdv1.Entry {
	kind, mode := kinds[file.GetType()], fs.FileMode(file.GetMode()).Perm()
	entry := &envdv1.Entry{
		Name: path.Base(file.GetPath()), Path: file.GetPath(), Type: kind.name, Size: int64(file.GetSize()), Mode: uint32(mode), Permissions: (mode | kind.bits).String(),
		Owner: file.GetOwner(), Group: file.GetGroup(), ModifiedTime: file.GetModifyTime(), Metadata: map[string]string{},
	}
	for key, value := range file.GetAttributes() {
		if key, ok := strings.CutPrefix(key, metadataPrefix); ok {
			entry.Metadata[key] = value
		}
	}
	if target := file.GetLinkTarget(); kind.bits == fs.ModeSymlink {
		if !path.IsAbs(target) {
			target = path.Join(path.Dir(file.GetPath()), target)
		}
		entry.IsSymlink, entry.SymlinkTarget = true, &target
		if resolved, err := s.statFile(ctx, c, file.GetPath(), true); err == nil {
			entry.Type, entry.Mode = kinds[resolved.GetType()].name, resolved.GetMode()&uint32(fs.ModePerm)
		}
	}
	return entry
}

func (s *Server) stat(ctx context.Context, c call, request *envdv1.PathRequest) (*envdv1.EntryResponse, error) {
	file, err := s.statFile(ctx, c, request.GetPath(), false)
	if err != nil {
		return nil, err
	}
	return &envdv1.EntryResponse{Entry: s.entryOf(ctx, c, file)}, nil
}

func (s *Server) listDirectory(ctx context.Context, c call, request *envdv1.ListDirRequest) (*envdv1.ListDirResponse, error) {
	response := &envdv1.ListDirResponse{}
	return response, s.listTree(ctx, c, request.GetPath(), request.GetDepth(), &counter{limit: listingLimit}, response)
}

func (s *Server) listTree(ctx context.Context, c call, dir string, depth uint32, total *counter, into *envdv1.ListDirResponse) error {
	// Read the whole directory first. Otherwise each level of recursion would hold a page that has
	// not been counted.
	var files []*coppicev1.FileInfo
	for file, err := range s.api.ListDirectory(ctx, &coppicev1.ListDirectoryRequest{Session: c.GetId(), Location: c.locate(dir), PageSize: 1000, Attributes: true}) {
		if err != nil {
			return err
		}
		if !total.add(file, len(file.GetAttributes())) {
			return status.Errorf(codes.ResourceExhausted, "the listing has over %s: ask for less depth", listingLimit)
		}
		files = append(files, file)
	}
	for _, file := range files {
		into.Entries = append(into.Entries, s.entryOf(ctx, c, file))
		if depth > 1 && file.GetType() == coppicev1.FileType_FILE_TYPE_DIRECTORY {
			// A directory that has been removed meanwhile is listed as empty.
			if err := s.listTree(ctx, c, file.GetPath(), depth-1, total, into); err != nil && status.Code(err) != codes.NotFound {
				return err
			}
		}
	}
	return nil
}

func (s *Server) makeDirectory(ctx context.Context, c call, request *envdv1.PathRequest) (*envdv1.EntryResponse, error) {
	made, err := s.api.Files.MakeDirectory(ctx, &coppicev1.MakeDirectoryRequest{Session: c.GetId(), Location: c.locate(request.GetPath())})
	switch {
	case status.Code(err) == codes.AlreadyExists:
		return nil, status.Errorf(codes.InvalidArgument, "the path already exists but it is not a directory: %q", request.GetPath())
	case err != nil:
		return nil, err
	case !made.GetCreated():
		return nil, status.Errorf(codes.AlreadyExists, "the directory %q already exists", request.GetPath())
	}
	return &envdv1.EntryResponse{Entry: s.entryOf(ctx, c, made.GetFile())}, nil
}

func (s *Server) move(ctx context.Context, c call, request *envdv1.MoveRequest) (*envdv1.EntryResponse, error) {
	moved, err := s.api.Files.MoveFile(ctx, &coppicev1.MoveFileRequest{Session: c.GetId(), Location: c.locate(request.GetSource()), Destination: c.resolve(request.GetDestination())})
	if err != nil {
		return nil, err
	}
	return s.stat(ctx, c, &envdv1.PathRequest{Path: moved.GetFile().GetPath()})
}

// remove, unlike the other calls, does not treat an empty path as the default directory.
func (s *Server) remove(ctx context.Context, c call, request *envdv1.PathRequest) (*envdv1.Empty, error) {
	_, err := s.api.Files.RemoveFile(ctx, &coppicev1.RemoveFileRequest{Session: c.GetId(), Location: c.fileOptions().Locate(c.resolve(request.GetPath())), Recursive: true})
	return &envdv1.Empty{}, err
}
