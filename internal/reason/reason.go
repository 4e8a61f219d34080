// Package reason marks errors that callers must tell apart from others with the same code, by an ErrorInfo in their details.
package reason

import (
	"fmt"
	"slices"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Reason is the `reason` of an ErrorInfo.
type Reason string

// The reasons. docs/api.md lists those that reach clients.
const (
	// NotDelivered is a node's word that a call did not reach the guest, so that it can be retried in
	// the session's next sandbox without running twice.
	NotDelivered Reason = "NOT_DELIVERED"
	ShuttingDown Reason = "SHUTTING_DOWN"
	NoTemplate   Reason = "TEMPLATE_NOT_FOUND"
	TooLarge     Reason = "TOO_LARGE_FOR_ANY_NODE"
)

// Errorf returns a gRPC error that has the reason.
func (r Reason) Errorf(code codes.Code, format string, args ...any) error {
	s, _ := status.New(code, fmt.Sprintf(format, args...)).WithDetails(&errdetails.ErrorInfo{Reason: string(r), Domain: "coppice"}) // It fails only for OK.
	return s.Err()
}

// Explains reports whether an error has the reason.
func (r Reason) Explains(err error) bool {
	return slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		info, _ := detail.(*errdetails.ErrorInfo)
		return info.GetReason() == string(r)
	})
}
