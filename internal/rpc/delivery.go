package rpc

import (
	"slices"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const notDelivered = "NOT_DELIVERED"

// NotDelivered is a node's Unavailable for a call that certainly has not reached the guest.
// Such a call can be made in the session's next sandbox without running twice.
func NotDelivered(message string) error {
	s, _ := status.New(codes.Unavailable, message).WithDetails(&errdetails.ErrorInfo{Reason: notDelivered, Domain: "coppice"}) // It fails only for OK.
	return s.Err()
}

// IsNotDelivered reports whether err came from NotDelivered.
func IsNotDelivered(err error) bool {
	return slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		info, _ := detail.(*errdetails.ErrorInfo)
		return info.GetReason() == notDelivered
	})
}
