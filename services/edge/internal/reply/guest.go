package reply

import (
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Clients tell some errors apart by their status, and others by the words that E2B's daemon uses.

var (
	unknownUser      = regexp.MustCompile(`^there is no user "(.*)" in the session`)
	missingDirectory = regexp.MustCompile(`^there is no directory "(.*)" to run in`)
)

// FromGuest returns an error of the guest with the code and the words that E2B's daemon gives it.
func FromGuest(err error) error {
	message := status.Convert(err).Message()
	switch {
	case status.Code(err) != codes.InvalidArgument:
		return err
	case unknownUser.MatchString(message):
		return status.Error(codes.Unauthenticated, unknownUser.ReplaceAllString(message, "invalid username: '$1': the user was not found"))
	default:
		return status.Error(codes.InvalidArgument, missingDirectory.ReplaceAllString(message, "cwd '$1' does not exist"))
	}
}
