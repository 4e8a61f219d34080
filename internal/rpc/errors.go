package rpc

import (
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/reason"
)

// NotDelivered returns the error with which a node says that a call definitely did not reach the guest.
func NotDelivered(message string) error {
	return reason.NotDelivered.Errorf(codes.Unavailable, "%s", message)
}

// IsNotDelivered reports whether err came from NotDelivered.
func IsNotDelivered(err error) bool { return reason.NotDelivered.Explains(err) }

// WrongStorage is the problem reported for a node whose snapshots other nodes cannot read.
const WrongStorage = "its storage is not the fleet's: give it the control host's snapshotter.storage"

// ForeignStorage is the error message for a control plane that does not own its bucket.
const ForeignStorage = "the storage belongs to another control plane: give this one its own snapshotter.storage, or stop the other and run `coppice storage recover` to take it over"
