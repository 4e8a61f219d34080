package rpc

import (
	"slices"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const notDelivered = "NOT_DELIVERED"

// NotDelivered returns the Unavailable error with which a node says that a call definitely did not
// reach the guest. The call can be retried in the session's next sandbox without running twice.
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

// WrongStorage is the problem reported for a node whose snapshots other nodes cannot read.
const WrongStorage = "its storage is not the fleet's: give it the control host's snapshotter.storage"

// ForeignStorage is the error message for a control plane that does not own its bucket.
const ForeignStorage = "the storage belongs to another control plane: give this one its own snapshotter.storage, or stop the other and run `coppice storage recover` to take it over"
