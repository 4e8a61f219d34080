package main

import (
	"errors"
	"net/http"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// errorDetails returns the HTTP status and the S3 error code in an error, where it has them.
func errorDetails(err error) (httpStatus int, code string) {
	if response, ok := errors.AsType[*awshttp.ResponseError](err); ok {
		httpStatus = response.HTTPStatusCode()
	}
	if apiErr, ok := errors.AsType[smithy.APIError](err); ok {
		code = apiErr.ErrorCode()
	}
	return httpStatus, code
}

// toStatus converts an SDK error to the contract's error. NotFound must mean only a missing object,
// and FailedPrecondition only a failed condition, since callers act on both.
func (s *store) toStatus(err error, key string) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	switch httpStatus, code := errorDetails(err); {
	case code == "NoSuchKey":
		return status.Errorf(codes.NotFound, "there is no object %s", key)
	case httpStatus == http.StatusPreconditionFailed:
		return status.Errorf(codes.FailedPrecondition, "%s does not meet the write's condition", key)
	case code == "NoSuchBucket":
		return status.Errorf(codes.InvalidArgument, "there is no bucket %q: create it, or check the storage's settings", s.Bucket)
	case httpStatus == http.StatusInsufficientStorage, code == "QuotaExceeded", code == "XMinioAdminBucketQuotaExceeded":
		return status.Errorf(codes.ResourceExhausted, "the bucket %q is full: make room in it, or delete sessions or snapshots", s.Bucket)
	case httpStatus == http.StatusUnauthorized, httpStatus == http.StatusForbidden:
		return status.Errorf(codes.PermissionDenied, "the bucket %q refuses the storage's credentials: %v", s.Bucket, err)
	default:
		// That includes 409, which a conditional write gets while another is under way.
		return status.Errorf(codes.Unavailable, "the bucket %q: %v", s.Bucket, err)
	}
}
