//go:build long

package server

import (
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/transfer"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// registrar captures the registered server.
type registrar struct{ *Server }

func (r *registrar) RegisterService(_ *grpc.ServiceDesc, server any) { r.Server = server.(*Server) }

// newServer has neither a kernel nor commands.
func newServer() *Server {
	var r registrar
	Register(&r, nil, nil, stream.NewPool(stream.DefaultLimits, func() bool { return true }))
	return r.Server
}

func TestTransferAndConnectionLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		for _, c := range []struct {
			table *transfer.Table
			limit int
			idle  time.Duration
		}{{s.transfers.Table, 256, 5 * time.Minute}, {s.connections.Table, 1024, 2 * time.Minute}} {
			var closed atomic.Int32
			open := func(id int) error {
				return c.table.Open(fmt.Sprint(id), func(opened *transfer.Transfer) error {
					opened.Abort = func() { closed.Add(1) }
					return nil
				})
			}
			for id := range c.limit {
				require.NoError(t, open(id))
			}
			err := open(c.limit)
			assert.Equal(t, codes.ResourceExhausted, status.Code(err))
			assert.ErrorContains(t, err, fmt.Sprint(c.limit))

			time.Sleep(c.idle - time.Second)
			assert.Zero(t, closed.Load())
			time.Sleep(2 * time.Second)
			assert.EqualValues(t, c.limit, closed.Load())
			assert.NoError(t, open(c.limit))
			c.table.CloseAll()
		}
	})
}

func TestWatchedDirectoryLimit(t *testing.T) {
	s, top := newServer(), t.TempDir()
	defer s.transfers.CloseAll()
	watch := func(id string) error {
		_, err := s.OpenWatch(t.Context(), &guestv1.OpenWatchRequest{Id: id, Location: &coppicev1.Location{Path: top, User: "root"}, Recursive: true})
		return err
	}
	for i := range 8191 {
		require.NoError(t, os.Mkdir(filepath.Join(top, fmt.Sprint(i)), 0o700))
	}
	require.NoError(t, watch("under"))
	s.transfers.CloseAll()
	require.NoError(t, os.Mkdir(filepath.Join(top, "more"), 0o700))
	err := watch("over")
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.ErrorContains(t, err, "over 8192 directories")
}

func TestRememberedCallLimit(t *testing.T) {
	s, runs := newServer(), 0
	call := func(id int) int {
		run, _ := once(s, fmt.Sprint(id), func() (int, error) {
			runs++
			return runs, nil
		})
		return run
	}
	for id := range 1024 {
		call(id)
	}
	assert.Equal(t, 1, call(0))
	call(1024)
	assert.Equal(t, 1026, call(0))
}
