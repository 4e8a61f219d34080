package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

func describe(key string, size *int64, etag *string, modified *time.Time) *storagev1.Object {
	return &storagev1.Object{Key: key, Size: uint64(aws.ToInt64(size)), Version: aws.ToString(etag), ModifyTime: timestamppb.New(aws.ToTime(modified))}
}

func (s *store) Get(req *storagev1.GetRequest, stream storagev1.StorageService_GetServer) error {
	object, body, err := s.open(stream.Context(), req)
	if err != nil {
		return s.toStatus(err, req.GetKey())
	}
	defer body.Close()
	if err := stream.Send(&storagev1.GetResponse{Object: object}); err != nil {
		return err
	}
	rest := storage.RangeLength(req, object.GetSize())
	for piece := make([]byte, min(rest, storage.PieceSize)); rest > 0; rest -= uint64(len(piece)) {
		piece = piece[:min(rest, storage.PieceSize)]
		if _, err := io.ReadFull(body, piece); err != nil {
			return s.toStatus(err, req.GetKey())
		}
		if err := stream.Send(&storagev1.GetResponse{Data: piece}); err != nil {
			return err
		}
	}
	return nil
}

func (s *store) open(ctx context.Context, req *storagev1.GetRequest) (*storagev1.Object, io.ReadCloser, error) {
	key, err := s.objectKey(req.GetKey())
	if err != nil {
		return nil, nil, err
	}
	// No object is this large, and the limit stops the sum from overflowing.
	first, length := min(req.GetOffset(), math.MaxInt64/2), min(req.GetLength(), math.MaxInt64/2)
	input := &s3.GetObjectInput{Bucket: &s.Bucket, Key: key}
	if length > 0 {
		input.Range = new(fmt.Sprintf("bytes=%d-%d", first, first+length-1))
	} else if first > 0 {
		input.Range = new(fmt.Sprintf("bytes=%d-", first))
	}
	got, err := s.client.GetObject(ctx, input)
	if httpStatus, _ := errorDetails(err); httpStatus == http.StatusRequestedRangeNotSatisfiable {
		object, err := s.stat(ctx, req.GetKey())
		if err == nil && storage.RangeLength(req, object.GetSize()) > 0 {
			err = status.Errorf(codes.Unavailable, "%s was replaced while it was being read", req.GetKey())
		}
		return object, http.NoBody, err
	}
	if err != nil {
		return nil, nil, err
	}
	object := describe(req.GetKey(), got.ContentLength, got.ETag, got.LastModified)
	if _, total, partial := strings.Cut(aws.ToString(got.ContentRange), "/"); partial {
		object.Size, err = strconv.ParseUint(total, 10, 64)
	} else if first > 0 && object.GetSize() > 0 {
		err = status.Errorf(codes.Unimplemented, "the bucket %q does not answer requests for ranges", s.Bucket)
	}
	if err != nil {
		_ = got.Body.Close()
	}
	return object, got.Body, err
}

func (s *store) Stat(ctx context.Context, req *storagev1.StatRequest) (*storagev1.StatResponse, error) {
	object, err := s.stat(ctx, req.GetKey())
	return &storagev1.StatResponse{Object: object}, s.toStatus(err, req.GetKey())
}

func (s *store) stat(ctx context.Context, name string) (*storagev1.Object, error) {
	key, err := s.objectKey(name)
	if err != nil {
		return nil, err
	}
	head, err := s.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: &s.Bucket, Key: key})
	// A HEAD response has no body, so a missing bucket looks like a missing object.
	if httpStatus, _ := errorDetails(err); httpStatus == http.StatusNotFound {
		return nil, status.Errorf(codes.NotFound, "there is no object %s", name)
	}
	if err != nil {
		return nil, err
	}
	return describe(name, head.ContentLength, head.ETag, head.LastModified), nil
}

func (s *store) List(ctx context.Context, req *storagev1.ListRequest) (*storagev1.ListResponse, error) {
	// No key has such a prefix, and some stores would refuse the request.
	if prefix := req.GetPrefix(); prefix != "" && storage.CheckKey(strings.TrimSuffix(prefix, "/")) != nil {
		return &storagev1.ListResponse{}, nil //nolint:nilerr // The list is empty.
	}
	input := &s3.ListObjectsV2Input{Bucket: &s.Bucket, Prefix: new(s.Prefix + req.GetPrefix()), MaxKeys: new(int32(storage.MaxBatch))}
	if size := req.GetPageSize(); size > 0 && size < storage.MaxBatch {
		input.MaxKeys = new(int32(size))
	}
	if req.GetPageToken() != "" {
		input.ContinuationToken = &req.PageToken
	}
	page, err := s.client.ListObjectsV2(ctx, input)
	if err != nil {
		return nil, s.toStatus(err, req.GetPrefix())
	}
	// Garbage collection deletes whatever a list omits, so an incomplete list must fail.
	if page.IsTruncated == nil || int(aws.ToInt32(page.KeyCount)) > len(page.Contents) || (*page.IsTruncated && aws.ToString(page.NextContinuationToken) == "") {
		return nil, status.Errorf(codes.Unavailable, "the bucket %q sent only part of a list", s.Bucket)
	}
	list := &storagev1.ListResponse{NextPageToken: aws.ToString(page.NextContinuationToken)}
	for _, found := range page.Contents {
		if key := strings.TrimPrefix(aws.ToString(found.Key), s.Prefix); storage.CheckKey(key) == nil {
			list.Objects = append(list.Objects, describe(key, found.Size, found.ETag, found.LastModified))
		}
	}
	return list, nil
}
