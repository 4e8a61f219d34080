package envd

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/services/edge/internal/reply"
)

// toConnect converts a gRPC status to a Connect error. Both use the same codes.
func toConnect(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	err = reply.FromGuest(err)
	return connect.NewError(connect.Code(status.Code(err)), errors.New(status.Convert(err).Message()))
}

func replyError(w http.ResponseWriter, err error) {
	problem := reply.Of(reply.FromGuest(err))
	if status.Code(err) == codes.ResourceExhausted && strings.Contains(problem.Message, "no space") {
		problem.Code = http.StatusInsufficientStorage
	}
	reply.JSON(w, problem.Code, problem)
}
