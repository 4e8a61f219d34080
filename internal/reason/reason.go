// Package reason marks errors that callers must tell apart from others with the same code, by an ErrorInfo in their details.
package reason

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
)

// Reason is the `reason` of an ErrorInfo.
type Reason string

// The reasons. All but the first reach clients.
const (
	// NotDelivered is a node's word that a call did not reach the guest, so that it can be retried in
	// the session's next sandbox without running twice.
	NotDelivered    Reason = "NOT_DELIVERED"
	ShuttingDown    Reason = "SHUTTING_DOWN"
	FilesLost       Reason = "FILES_LOST"
	PolicyDenied    Reason = "POLICY_DENIED"
	ApprovalDenied  Reason = "APPROVAL_DENIED"
	ApprovalExpired Reason = "APPROVAL_EXPIRED"
	NoTemplate      Reason = "TEMPLATE_NOT_FOUND"
	TooLarge        Reason = "TOO_LARGE_FOR_ANY_NODE"
)

// Errorf returns a gRPC error that has the reason.
func (r Reason) Errorf(code codes.Code, format string, args ...any) error {
	return r.WithDetails(code, fmt.Sprintf(format, args...), nil)
}

// WithDetails is Errorf for an error whose ErrorInfo has metadata, or that has further details.
func (r Reason) WithDetails(code codes.Code, message string, metadata map[string]string, more ...protoadapt.MessageV1) error {
	info := &errdetails.ErrorInfo{Reason: string(r), Domain: "coppice", Metadata: metadata}
	s, err := status.New(code, message).WithDetails(append([]protoadapt.MessageV1{info}, more...)...)
	return cmp.Or(err, s.Err())
}

// Explains reports whether an error has the reason.
func (r Reason) Explains(err error) bool {
	return slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		info, _ := detail.(*errdetails.ErrorInfo)
		return info.GetReason() == string(r)
	})
}
