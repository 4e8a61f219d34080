package main

import (
	"errors"
	"net/http"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// answer is the HTTP status and S3's code in an error, as far as it has them.
func answer(err error) (httpStatus int, code string) {
	if response, ok := errors.AsType[*awshttp.ResponseError](err); ok {
		httpStatus = response.HTTPStatusCode()
	}
	if refusal, ok := errors.AsType[smithy.APIError](err); ok {
		code = refusal.ErrorCode()
	}
	return httpStatus, code
}

// failure gives the SDK's error the contract's code. Only an absent object may be
// NotFound, and only a lost race FailedPrecondition: callers act on both.
func (s *store) failure(err error, key string) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	switch httpStatus, code := answer(err); {
	case code == "NoSuchKey":
		return status.Errorf(codes.NotFound, "there is no object %s", key)
	case httpStatus == http.StatusPreconditionFailed:
		return status.Errorf(codes.FailedPrecondition, "%s is not as the write's condition wants it", key)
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
