package client

import (
	"context"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// lossHeader is the response metadata that describes what a session has lost.
const lossHeader = "coppice-loss-bin"

type onLossKey struct{}

// OnLoss returns a context whose calls call notify when they find that their session has lost
// work, as in a crash, but can still proceed. notify runs on the connection's reader, so it
// must not block or make calls. The function of an earlier OnLoss is called too.
func OnLoss(ctx context.Context, notify func(*coppicev1.Loss)) context.Context {
	earlier, _ := ctx.Value(onLossKey{}).(func(*coppicev1.Loss))
	return context.WithValue(ctx, onLossKey{}, func(loss *coppicev1.Loss) {
		if notify(loss); earlier != nil {
			earlier(loss)
		}
	})
}

func noticeLoss(ctx context.Context, received metadata.MD) {
	notify, _ := ctx.Value(onLossKey{}).(func(*coppicev1.Loss))
	for _, data := range received[lossHeader] {
		if loss := new(coppicev1.Loss); notify != nil && proto.Unmarshal([]byte(data), loss) == nil {
			notify(loss)
		}
	}
}

// FilesLost returns the loss if err reports that the session's files were reverted, and
// otherwise nil. Only the first call after such a loss fails. It did nothing, and can be retried.
func FilesLost(err error) *coppicev1.Loss {
	for _, detail := range status.Convert(err).Details() {
		if loss, ok := detail.(*coppicev1.Loss); ok {
			return loss
		}
	}
	return nil
}
