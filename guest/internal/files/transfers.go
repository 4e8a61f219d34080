package files

import (
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/transfer"
)

// chunkSize is how much of a file is moved at a time.
const chunkSize = 512 << 10

var errClosed = status.Error(codes.Aborted, "the transfer was closed before it was done: start it again")

// Transfers holds a sandbox's open downloads and uploads. Closing an unfinished upload undoes it.
type Transfers struct{ *transfer.Table }

// NewTransfers returns an empty set of transfers. The limit is low because each may hold a thread.
func NewTransfers(streams *stream.Pool) Transfers {
	return Transfers{transfer.NewTable(streams, transfer.Kind{Plural: "transfers", Max: 256, Idle: 5 * time.Minute})}
}
