// Package server implements the guest protocol.
package server

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/guest/internal/files"
	"github.com/coppice/coppice/guest/internal/machine"
	"github.com/coppice/coppice/guest/internal/port"
	"github.com/coppice/coppice/guest/internal/process"
	"github.com/coppice/coppice/guest/internal/saveable"
	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/writeback"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

const (
	// rememberedCalls is how many results are kept to answer retries that have a call id.
	rememberedCalls = 1024

	defaultPageSize, maxPageSize = 100, 1000
	// pageBytes ends a page early. Even with the entry that exceeds it, a page fits in gRPC's 4
	// MiB.
	pageBytes = 1 << 20
)

// Server implements both services of the guest protocol.
type Server struct {
	guestv1.UnimplementedControlServiceServer
	guestv1.UnimplementedWorkServiceServer

	kernel      *machine.Kernel
	processes   *process.Table
	transfers   files.Transfers
	connections port.Connections
	lister      files.Lister
	saveable    saveable.Checker
	results     *lru.Cache[string, any]

	binding sync.Mutex
	// authority is the certificate that Bind last installed.
	authority []byte
	// started is set once the start command has been run.
	started  bool
	defaults atomic.Pointer[process.Defaults]
}

// Register adds the services to a gRPC server.
func Register(registrar grpc.ServiceRegistrar, kernel *machine.Kernel, processes *process.Table, streams *stream.Pool) {
	results, _ := lru.New[string, any](rememberedCalls) // fails only for a size below 1
	s := &Server{kernel: kernel, processes: processes, transfers: files.NewTransfers(streams), connections: port.NewConnections(streams), results: results}
	s.defaults.Store(&process.Defaults{})
	guestv1.RegisterControlServiceServer(registrar, s)
	guestv1.RegisterWorkServiceServer(registrar, s)
}

// once runs call only once for a call id. A retry waits for the first call and gets its result.
func once[Response any](s *Server, callID string, call func() (Response, error)) (Response, error) {
	if callID == "" {
		return call()
	}
	result := sync.OnceValues(call)
	// The type separates calls of different methods that share an id.
	if first, ok, _ := s.results.PeekOrAdd(fmt.Sprintf("%T %s", call, callID), result); ok {
		result = first.(func() (Response, error))
	}
	return result()
}

// changeFiles is once for a call that changes files, and returns when they are on the disk.
func changeFiles[Response any](s *Server, callID string, call func() (Response, error)) (Response, error) {
	defer writeback.Sync()
	return once(s, callID, call)
}

func pageSize(requested uint32) int {
	return int(min(cmp.Or(requested, defaultPageSize), maxPageSize))
}
