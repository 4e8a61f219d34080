package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/testbed"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

func TestDamagedObjectsAreRefusedAndNotReused(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	damages := map[string]func(content, other []byte) []byte{
		"flipped":   func(content, _ []byte) []byte { content[len(content)/2] ^= 1; return content },
		"truncated": func(content, _ []byte) []byte { return content[:len(content)-1] },
		"emptied":   func(_, _ []byte) []byte { return []byte{} },
		"swapped":   func(_, other []byte) []byte { return other },
		"missing":   func(_, _ []byte) []byte { return nil },
	}
	kinds := map[string]string{"manifest": "images/org-%s/*", "pack": "packs/org-%s/*.pack", "index": "packs/org-%s/*.index", "key": "keys/org-%s"}

	// Each case is an organisation, with another image to swap objects with.
	s.store(s.imageOf("other", "image", random(0, mib)))
	images, paths, originals := map[string]*local{}, map[string]string{}, map[string][]byte{}
	for kind, pattern := range kinds {
		for damage, apply := range damages {
			name := kind + "-" + damage
			images[name] = s.imageOf(name, "image", random(1, mib))
			s.store(images[name])
			paths[name] = s.objects(fmt.Sprintf(pattern, name))[0]
			s.store(s.imageOf(name, "sibling", random(2, mib)))
			others := slices.Concat(s.objects(fmt.Sprintf(pattern, name)), s.objects(fmt.Sprintf(pattern, "other")))
			other, err := os.ReadFile(others[slices.IndexFunc(others, func(path string) bool { return path != paths[name] })])
			require.NoError(t, err)
			originals[name], err = os.ReadFile(paths[name])
			require.NoError(t, err)
			if content := apply(slices.Clone(originals[name]), other); content == nil {
				require.NoError(t, os.Remove(paths[name]))
			} else {
				require.NoError(t, os.WriteFile(paths[name], content, 0o600))
			}
		}
	}

	cold := s.addHost()
	for name, image := range images {
		t.Log(name)
		_, err := cold.Fetch(t.Context(), &snapshotterv1.FetchRequest{Image: s.image(name, "image")})
		if name == "manifest-missing" {
			requireCode(t, codes.NotFound, err)
		} else {
			requireCode(t, codes.DataLoss, err)
		}
		if strings.HasPrefix(name, "key-") {
			_, err = s.tryStore(image)
			requireCode(t, codes.DataLoss, err)
			require.NoError(t, os.WriteFile(paths[name], originals[name], 0o600))
			require.NoError(t, os.Chown(paths[name], nobody, nobody))
		}
		// The host that wrote it all still remembers the objects as they were.
		later := s.imageOf(name, "later", random(1, mib))
		s.store(later, image)
		s.store(image)
	}
	s.restart()
	for name, image := range images {
		s.fetch(image)
		s.fetch(&local{Ref: s.image(name, "later").GetRef(), Dir: image.GetDir()})
	}
}

func TestLostPackIsNotReused(t *testing.T) {
	s := newStack(t, testbed.Btrfs(t, "1G"))
	for name, lose := range map[string]func(string) error{
		"removed": os.Remove, "truncated": func(path string) error { return os.Truncate(path, mib) },
	} {
		first := s.imageOf(name, "one", random(1, 20*mib))
		s.store(first)
		require.NoError(t, lose(s.objects("packs/org-" + name + "/*.pack")[0]))
		second := s.clone(first, name, "two")
		s.store(second, first)
		s.fetch(second)
	}
}

// whileStoring runs disturb once an upload has a pack in the bucket.
func (s *stack) whileStoring(image *local, disturb func()) error {
	done := make(chan error, 1)
	client := s.host
	go func() {
		_, err := client.Store(s.t.Context(), &snapshotterv1.StoreRequest{Image: image})
		done <- err
	}()
	require.Eventually(s.t, func() bool { return len(s.objects("packs/*/*.pack")) > 0 }, time.Minute, time.Millisecond)
	disturb()
	return <-done
}

func TestStoreSurvivesPluginCrash(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	image := s.imageOf("acme", "image", random(1, 128*mib))
	require.NoError(t, s.whileStoring(image, func() {
		lists, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", s.process.Process.Pid))
		require.NoError(t, err)
		var children []byte
		for _, list := range lists {
			content, _ := os.ReadFile(list)
			children = append(children, content...)
		}
		plugin, err := strconv.Atoi(strings.TrimSpace(string(children)))
		require.NoError(t, err)
		require.NoError(t, syscall.Kill(plugin, syscall.SIGKILL))
	}))
	s.fetch(image)
	require.Empty(t, s.objects(".incoming/*"))
}

func TestAKilledStoreIsWholeOrAbsentAndCanBeRepeated(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	image := s.imageOf("acme", "image", random(1, 128*mib))
	_ = s.whileStoring(image, s.restart) // It may have finished just in time.
	if fetched, _, err := s.tryFetch(image); err == nil {
		require.NoError(t, compare(image.GetDir(), fetched.GetDir()))
	} else {
		requireCode(t, codes.NotFound, err)
	}
	s.store(image)
	s.fetch(image)
}

func TestStoreWaitsForKeysAndRevocationStopsFetches(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	kill(s.credentials)
	var stores errgroup.Group
	var images []*local
	for i, h := range []*host{s.host, s.addHost()} {
		image := s.imageOf("acme", fmt.Sprint("image-", i), random(uint64(i), page))
		images = append(images, image)
		stores.Go(func() error {
			_, err := h.Store(t.Context(), &snapshotterv1.StoreRequest{Image: image})
			return err
		})
	}
	s.start("credentials")
	require.NoError(t, stores.Wait(), "both hosts make a key, and one wins")

	marker := filepath.Join(s.dir, "vault-local/keys/org-acme.disabled")
	require.NoError(t, os.WriteFile(marker, nil, 0o644))
	_, _, err := s.tryFetch(images[0])
	requireCode(t, codes.FailedPrecondition, err)
	require.ErrorContains(t, err, "disabled")
	require.NoError(t, os.Remove(marker))
	s.fetch(images[0])
	s.fetch(images[1])
}

func TestAFullDiskIsReportedAndRecovers(t *testing.T) {
	small := func() string {
		dir := testbed.Dir(t)
		testbed.Run(t, "mount", "-t", "tmpfs", "-o", "size=24M", "tmpfs", dir)
		t.Cleanup(func() { testbed.Run(t, "umount", "--lazy", dir) })
		return dir
	}
	s := newStackWithBucket(t, testbed.Dir(t), small())
	_, err := s.tryStore(s.imageOf("acme", "large", random(1, 40*mib)))
	requireCode(t, codes.ResourceExhausted, err)
	require.ErrorContains(t, err, "is full")
	s.awaitPacks(0)

	image := s.imageOf("acme", "fits", slices.Repeat(random(2, 10*mib), 3))
	s.store(image)
	s.volume = small()
	_, _, err = s.tryFetch(image)
	requireCode(t, codes.ResourceExhausted, err)
	require.ErrorContains(t, err, "is full")
}

func TestDeleteFreesSpace(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	s.store(s.imageOf("", "templates/t", random(1, mib)))
	s.store(s.imageOf("acme", "sessions/a/1", random(2, mib)))
	s.store(s.imageOf("acme", "sessions/a/2", random(3, mib)))
	kept := s.imageOf("acme", "sessions/ab/1", slices.Concat(random(1, mib), random(2, mib)))
	s.store(kept)

	s.remove("", "templates/t")
	s.remove("acme", "sessions/a")
	s.awaitPacks(3)
	s.fetch(kept)
	_, _, err := s.tryFetch(s.image("acme", "sessions/a/1"))
	requireCode(t, codes.NotFound, err)

	require.NoError(t, os.WriteFile(filepath.Join(s.dir, "vault-local/keys/org-acme.disabled"), nil, 0o644))
	s.remove("acme", "sessions/ab/1")
	s.awaitPacks(0)
}
