package client

import (
	"context"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// lossHeader is where a response carries what its session has lost.
const lossHeader = "coppice-loss-bin"

type onLossKey struct{}

// OnLoss has notify told when a call made with the context finds that its session has lost
// work, as in a crash, and goes on all the same. It is called from the connection's reader,
// and so must not block or make calls. A function from an earlier OnLoss is told too.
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

// FilesLost returns the loss if err is that of the one call which fails because its
// session's files went back. That call did nothing, and can be made again.
func FilesLost(err error) *coppicev1.Loss {
	for _, detail := range status.Convert(err).Details() {
		if loss, ok := detail.(*coppicev1.Loss); ok {
			return loss
		}
	}
	return nil
}
