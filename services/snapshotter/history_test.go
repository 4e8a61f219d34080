package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

func (s *stack) packBytes() (total int64) {
	for _, path := range s.objects("packs/*/*.pack") {
		if info, err := os.Stat(path); err == nil {
			total += info.Size()
		}
	}
	return total
}

// Each image replaces nearly all of the previous one, except for a small part that all later
// images keep.
func TestThinnedHistoryDoesNotKeepPacksForAFewChunks(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	const images, permanent, temporary = 12, 32 * page, 2 * mib
	var kept []byte
	var last []*local
	for i := range uint64(images) {
		kept = append(kept, random(2*i, permanent)...)
		image := s.imageOf("acme", fmt.Sprint("image-", i), slices.Concat(kept, random(2*i+1, temporary)))
		_, err := s.Store(t.Context(), &snapshotterv1.StoreRequest{Image: image, Relatives: last, Background: true})
		require.NoError(t, err)
		last = []*local{image}
	}
	for i := range images - 1 {
		s.remove("acme", fmt.Sprint("image-", i))
	}
	const needed = images*permanent + temporary
	require.Eventually(t, func() bool { return s.packBytes() < 3*needed }, time.Minute, 20*time.Millisecond)
	s.fetch(last[0])
}

// The images share their chunks, so each delete condemns what another upload wants.
func TestCollectionRacesUploadsAndFetchesOnTwoHosts(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	var racers sync.WaitGroup
	for i, h := range []*host{s.host, s.addHost()} {
		image := s.imageOf("acme", fmt.Sprint("image-", i), random(0, mib))
		fetched := s.image("acme", image.GetRef().GetName())
		racers.Go(func() {
			for round := range 12 {
				_, storeErr := h.Store(t.Context(), &snapshotterv1.StoreRequest{Image: image, Background: round%2 == 0})
				time.Sleep(time.Duration(round*(i+1)%5) * 60 * time.Millisecond)
				_, fetchErr := h.Fetch(t.Context(), &snapshotterv1.FetchRequest{Image: fetched})
				_, deleteErr := h.Delete(t.Context(), &snapshotterv1.DeleteRequest{Ref: image.GetRef()})
				assert.NoError(t, errors.Join(storeErr, fetchErr, deleteErr, compare(image.GetDir(), fetched.GetDir())))
				time.Sleep(time.Duration(round%4) * 170 * time.Millisecond)
			}
		})
	}
	racers.Wait()
	s.awaitPacks(0)
}
