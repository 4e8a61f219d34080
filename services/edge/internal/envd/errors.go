package envd

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/services/edge/internal/reply"
)

// Clients tell some errors apart by their status, and others by the words that E2B's daemon uses.

var (
	unknownUser      = regexp.MustCompile(`^there is no user "(.*)" in the session`)
	missingDirectory = regexp.MustCompile(`^there is no directory "(.*)" to run in`)
)

// translate returns an error of the guest with the code and the words that E2B's daemon gives it.
func translate(err error) error {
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

// toConnect converts a gRPC status to a Connect error. Both use the same codes.
func toConnect(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	err = translate(err)
	return connect.NewError(connect.Code(status.Code(err)), errors.New(status.Convert(err).Message()))
}

func replyError(w http.ResponseWriter, err error) {
	problem := reply.Of(translate(err))
	if status.Code(err) == codes.ResourceExhausted && strings.Contains(problem.Message, "no space") {
		problem.Code = http.StatusInsufficientStorage
	}
	reply.JSON(w, problem.Code, problem)
}
