package main

import (
	"context"
	"crypto/rand"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// Put uses a single request, since S3 allows up to 5 GB in one.
func (s *store) Put(stream storagev1.StorageService_PutServer) error {
	ctx := stream.Context()
	first, err := storage.BeginPut(stream)
	if err != nil {
		return err
	}
	header := first.GetHeader()
	input := &s3.PutObjectInput{Bucket: &s.Bucket, Key: new(s.Prefix + header.GetKey()), ContentLength: new(int64(header.GetSize()))}
	if header.GetIfAbsent() {
		input.IfNoneMatch = new("*")
	} else if wanted, ok := header.GetCondition().(*storagev1.PutHeader_IfVersion); ok {
		// Always quote it, since an empty header would mean no condition.
		input.IfMatch = new(`"` + strings.Trim(wanted.IfVersion, `"`) + `"`)
	}
	if input.IfNoneMatch != nil || input.IfMatch != nil {
		if err := s.checkConditions(ctx); err != nil {
			return s.toStatus(err, header.GetKey())
		}
	}

	content, err := s.receive(first, stream)
	if err != nil {
		return err
	}
	defer content.release()
	input.Body = content.body
	var written *s3.PutObjectOutput
	if input.IfMatch != nil {
		// Some releases of MinIO treat If-Match as satisfied when the object is missing.
		_, err = s.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: input.Bucket, Key: input.Key})
	}
	if err == nil {
		written, err = s.client.PutObject(ctx, input, withPayloadHash(content.digest))
	}
	if _, code := errorDetails(err); code == "NoSuchKey" || code == "NotFound" {
		return status.Errorf(codes.FailedPrecondition, "%s is not there to be replaced", header.GetKey())
	}
	if err != nil {
		return s.toStatus(err, header.GetKey())
	}
	return stream.SendAndClose(&storagev1.PutResponse{Version: aws.ToString(written.ETag)})
}

// withPayloadHash makes the store verify the content's SHA-256, which the SDK omits over TLS.
func withPayloadHash(digest string) func(*s3.Options) {
	set := func(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (middleware.InitializeOutput, middleware.Metadata, error) {
		return next.HandleInitialize(v4.SetPayloadHash(ctx, digest), in)
	}
	return s3.WithAPIOptions(func(stack *middleware.Stack) error {
		return stack.Initialize.Add(middleware.InitializeMiddlewareFunc("PayloadHash", set), middleware.After)
	})
}

// checkConditions refuses a store that ignores conditional writes, which would let two writers win.
func (s *store) checkConditions(ctx context.Context) error {
	if s.conditional.Load() {
		return nil
	}
	// No valid key starts with a dot, so this cannot clash with an object.
	probe := s3.PutObjectInput{Bucket: &s.Bucket, Key: new(s.Prefix + ".probe-" + rand.Text())}
	if _, err := s.client.PutObject(ctx, &probe); err != nil {
		return err
	}
	defer func() { _, _ = s.client.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: probe.Bucket, Key: probe.Key}) }()

	ifAbsent, ifOther := probe, probe
	ifAbsent.IfNoneMatch, ifOther.IfMatch = new("*"), new(`"00000000000000000000000000000000"`)
	for _, mustFail := range []*s3.PutObjectInput{&ifAbsent, &ifOther} {
		_, err := s.client.PutObject(ctx, mustFail)
		switch httpStatus, _ := errorDetails(err); {
		case err == nil, httpStatus == http.StatusNotImplemented:
			return status.Errorf(codes.Unimplemented, "the bucket %q does not honour If-None-Match and If-Match on writes: use a store that does", s.Bucket)
		case httpStatus != http.StatusPreconditionFailed:
			return err
		}
	}
	s.conditional.Store(true)
	return nil
}

func (s *store) Delete(ctx context.Context, req *storagev1.DeleteRequest) (*storagev1.DeleteResponse, error) {
	if len(req.GetKeys()) > storage.MaxBatch {
		return nil, status.Errorf(codes.InvalidArgument, "delete at most %d objects a call", storage.MaxBatch)
	}
	batch := &types.Delete{Quiet: new(true)}
	for _, name := range req.GetKeys() {
		key, err := s.objectKey(name)
		if err != nil {
			return nil, err
		}
		batch.Objects = append(batch.Objects, types.ObjectIdentifier{Key: key})
	}
	if len(batch.Objects) == 0 {
		return &storagev1.DeleteResponse{}, nil
	}
	result, err := s.client.DeleteObjects(ctx, &s3.DeleteObjectsInput{Bucket: &s.Bucket, Delete: batch})
	if err != nil {
		return nil, s.toStatus(err, req.GetKeys()[0])
	}
	for _, left := range result.Errors {
		if code := aws.ToString(left.Code); code != "NoSuchKey" {
			return nil, status.Errorf(codes.Unavailable, "the bucket %q did not delete %s: %s: %s", s.Bucket, aws.ToString(left.Key), code, aws.ToString(left.Message))
		}
	}
	return &storagev1.DeleteResponse{}, nil
}
