//go:build long

package server

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sync/semaphore"

	"github.com/coppice/coppice/internal/config"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/image"
)

func TestConcurrentTransferLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(config.Snapshotter{}, nil, nil, nil, nil)
		req := &snapshotterv1.FetchRequest{Image: &snapshotterv1.LocalImage{Ref: &snapshotterv1.ImageRef{Name: "a"}, Dir: "/a"}}
		for slots, most := range map[*semaphore.Weighted]int{s.stores: 3, s.backgroundStores: 1, s.fetches: 4} {
			var begun atomic.Int32
			done := make(chan struct{})
			for range most + 1 {
				go func() {
					_, err := s.transfer(t.Context(), req, slots, func(context.Context, image.Local, []image.Local) (uint64, error) {
						begun.Add(1)
						<-done
						return 0, nil
					})
					assert.NoError(t, err)
				}()
			}
			synctest.Wait()
			assert.EqualValues(t, most, begun.Load())
			close(done)
			synctest.Wait()
			assert.EqualValues(t, most+1, begun.Load())
		}
	})
}
