// Package fault converts system errors to gRPC statuses with advice for the user.
package fault

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/archive"
)

var errnoStatuses = map[syscall.Errno]struct {
	code   codes.Code
	advice string
}{
	syscall.ENOENT:       {codes.NotFound, ""},
	syscall.EACCES:       {codes.PermissionDenied, "; name a user who has permission, such as root"},
	syscall.EPERM:        {codes.PermissionDenied, "; name a user who has permission, such as root"},
	syscall.EROFS:        {codes.PermissionDenied, ""},
	syscall.ENOSPC:       {codes.ResourceExhausted, "; remove some files, or use a session with a larger disk"},
	syscall.EDQUOT:       {codes.ResourceExhausted, "; remove some files"},
	syscall.EFBIG:        {codes.ResourceExhausted, ""},
	syscall.EAGAIN:       {codes.ResourceExhausted, "; the session has reached its process limit, so kill some processes"},
	syscall.ENOMEM:       {codes.ResourceExhausted, "; kill some processes, or use a session with more memory"},
	syscall.EMFILE:       {codes.ResourceExhausted, "; end some commands or transfers, or the processes that hold files open"},
	syscall.ENFILE:       {codes.ResourceExhausted, "; end some commands or transfers, or the processes that hold files open"},
	syscall.EEXIST:       {codes.AlreadyExists, ""},
	syscall.ENOTEMPTY:    {codes.FailedPrecondition, ""},
	syscall.EXDEV:        {codes.FailedPrecondition, "; copy it and remove the original"},
	syscall.ENOTDIR:      {codes.InvalidArgument, ""},
	syscall.EISDIR:       {codes.InvalidArgument, ""},
	syscall.EINVAL:       {codes.InvalidArgument, ""},
	syscall.ELOOP:        {codes.InvalidArgument, ""},
	syscall.ENAMETOOLONG: {codes.InvalidArgument, ""},
	syscall.E2BIG:        {codes.InvalidArgument, "; an argument or variable is limited to 128 KiB, so pass larger data as a file or as input"},
	syscall.ENOEXEC:      {codes.InvalidArgument, "; a script needs a #! line, and a program must be built for this processor"},
}

// IsExhausted reports whether a call failed for lack of descriptors or memory. Such an error says
// nothing about the file that the call named.
func IsExhausted(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

// Wrap returns the status "cannot ACTION: CAUSE". If err is nil or already a status, it returns err
// unchanged.
func Wrap(err error, action string, args ...any) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	action = fmt.Sprintf(action, args...)
	code, cause := codes.FailedPrecondition, err.Error()
	var (
		errno   syscall.Errno
		pathErr *fs.PathError
	)
	if errors.As(err, &pathErr) {
		cause = pathErr.Err.Error()
		if quoted := fmt.Sprintf("%q", pathErr.Path); !strings.Contains(action, quoted) {
			cause = quoted + ": " + cause
		}
	}
	if errors.Is(err, archive.ErrInvalid) {
		code = codes.InvalidArgument
	} else if errors.As(err, &errno) {
		if known, ok := errnoStatuses[errno]; ok {
			code, cause = known.code, cause+known.advice
		}
	}
	return status.Errorf(code, "cannot %s: %s", action, strings.ToValidUTF8(cause, "\uFFFD"))
}
