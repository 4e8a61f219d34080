package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"pgregory.net/rapid"

	"github.com/coppice/coppice/internal/testbed"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

func TestImageRoundTripsToAnotherHost(t *testing.T) {
	s := newStack(t, testbed.Btrfs(t, "1G"))
	image := s.imageOf("acme", "sessions/a/1", random(1, 20*mib))
	s.write(image, "disk.ext4", 5<<30, make([]byte, 8*mib))
	s.resize(image, 10<<30)
	s.write(image, "snapshot.pb", 0, []byte("a plain secret"))
	s.write(image, "memory/pages", 0, bytes.Repeat([]byte("compressible "), mib))
	s.write(image, "memory/empty", 0, nil)
	require.NoError(t, os.Mkdir(filepath.Join(image.GetDir(), "nothing"), 0o755))
	require.NoError(t, os.Chmod(filepath.Join(image.GetDir(), "nothing"), 0o755))

	require.InDelta(t, 20*mib, s.store(image), mib/4)
	require.Zero(t, s.store(image), "a repeat sends nothing")
	for _, path := range slices.Concat(s.objects("packs/*/*"), s.objects("images/*/*/*/*")) {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		require.False(t, bytes.Contains(content, []byte("a plain secret")) || bytes.Contains(content, []byte("disk.ext4")), path)
	}

	defer syscall.Umask(syscall.Umask(0o077))
	s.restart()
	fetched, _ := s.fetch(image)
	var disk, memory unix.Stat_t
	require.NoError(t, unix.Stat(filepath.Join(fetched.GetDir(), "disk.ext4"), &disk))
	require.NoError(t, unix.Stat(filepath.Join(fetched.GetDir(), "memory"), &memory))
	require.EqualValues(t, 20*mib, disk.Blocks*512, "holes and zeros take no space")
	require.EqualValues(t, 0o640, disk.Mode&0o777)
	require.EqualValues(t, 0o750, memory.Mode&0o777)

	_, err := s.Fetch(t.Context(), &snapshotterv1.FetchRequest{Image: fetched})
	require.NoError(t, err, "a fetch can be repeated")
	require.NoError(t, compare(image.GetDir(), fetched.GetDir()))
}

func TestSharedBlocksAreNeitherReadNorDownloaded(t *testing.T) {
	s := newStack(t, testbed.Btrfs(t, "1G"))
	template := s.imageOf("", "templates/t", random(1, 70*mib))
	s.store(template)
	disk := s.clone(template, "acme", "sessions/a/1")
	s.resize(disk, 10<<30)
	// Not synced: the filesystem still maps this range to the template's blocks.
	s.write(disk, "disk.ext4", 30*mib, random(2, mib))

	before := s.counter("io", "rchar")
	require.InDelta(t, mib, s.store(disk, template), mib/2)
	require.Less(t, s.counter("io", "rchar")-before, int64(3*mib))

	s.restart()
	fetched, downloaded := s.fetch(disk, template)
	require.Less(t, downloaded, 2*mib)

	next := s.clone(fetched, "acme", "sessions/a/2")
	before = s.counter("io", "rchar")
	require.Less(t, s.store(next, template), mib/4)
	require.Less(t, s.counter("io", "rchar")-before, int64(3*mib), "a fetched disk shares the template's blocks")

	require.NoError(t, os.RemoveAll(template.GetDir()))
	s.fetch(next, template, s.image("acme", "never-stored"))
}

func TestOnlyUnchangedSegmentsAreTakenWholeAndTheyOutliveTheirOrigin(t *testing.T) {
	s := newStack(t, testbed.Btrfs(t, "1G"))
	origin := s.image("acme", "sessions/origin/1")
	for segment := range 3 {
		s.write(origin, "disk.ext4", int64(segment)*64*mib, random(uint64(segment), mib))
	}
	s.store(origin)
	s.restart()
	// Neither edit leaves a block that the origin does not have too.
	next := s.clone(origin, "acme", "sessions/next/1")
	s.apply(next, edit{Kind: "hole", Offset: page, Size: page})
	s.resize(next, 128*mib+page)
	require.Less(t, s.store(next, origin), mib/4)

	s.store(s.imageOf("acme", "sessions/origin/2", random(3, mib)))
	s.awaitPacks(3)
	s.remove("acme", "sessions/origin")
	s.awaitPacks(2)
	s.restart()
	s.fetch(next)
}

func TestImagesWithACommonOriginAreDownloadedOnce(t *testing.T) {
	s := newStack(t, testbed.Btrfs(t, "1G"))
	origin := s.imageOf("acme", "sessions/origin/1", random(1, 70*mib))
	s.store(origin)
	tasks := make([]*local, 4)
	for i := range tasks {
		tasks[i] = s.clone(origin, "acme", fmt.Sprintf("sessions/task%d/1", i))
		s.write(tasks[i], "disk.ext4", 30*mib, random(uint64(2+i), mib))
		s.store(tasks[i], origin)
	}
	s.remove("acme", "sessions/origin")
	require.NoError(t, os.RemoveAll(origin.GetDir()))

	var downloaded atomic.Uint64
	fetch := func(task *local) string {
		staged, final := s.image("acme", task.GetRef().GetName()), task.GetDir()+".fetched"
		response, err := s.Fetch(t.Context(), &snapshotterv1.FetchRequest{Image: staged, FinalDir: final})
		assert.NoError(t, errors.Join(err, os.Rename(staged.GetDir(), final), compare(task.GetDir(), final)))
		downloaded.Add(response.GetDownloadedBytes())
		return final
	}
	require.NoError(t, os.RemoveAll(fetch(tasks[0])))
	require.Less(t, downloaded.Swap(0), uint64(3*mib), "the host has stored the others")

	s.restart()
	var fetches sync.WaitGroup
	for _, task := range tasks[:3] {
		fetches.Go(func() { fetch(task) })
	}
	fetches.Wait()
	require.Less(t, downloaded.Swap(0), uint64(76*mib), "fetches that run together")

	require.NoError(t, os.RemoveAll(tasks[0].GetDir()+".fetched"))
	fetch(tasks[3])
	require.Less(t, downloaded.Load(), uint64(3*mib), "after one of the relatives has gone")
}

func TestOnlyOperatorChunksAreSharedAcrossOwners(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	public, private := random(1, 2*mib), random(2, 2*mib)
	s.store(s.imageOf("", "templates/t", public))
	first := s.imageOf("acme", "one", private)
	s.store(first)
	s.restart()

	require.Less(t, s.store(s.imageOf("acme", "two", slices.Concat(public, private))), mib/2)
	for _, organisation := range []string{"operator", ""} {
		require.Greater(t, s.store(s.imageOf(organisation, "one", private), first), 2*mib)
	}
	_, _, err := s.tryFetch(s.image("other", "one"))
	requireCode(t, codes.NotFound, err)
}

func TestShiftedPagesAreShared(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	memory := random(1, 70*mib)
	first := s.imageOf("acme", "one", memory)
	s.store(first)
	second := s.imageOf("acme", "two", slices.Concat(memory[:mib], random(2, 3*page), memory[mib:]))
	require.Less(t, s.store(second, first), mib)
	_, downloaded := s.fetch(second, first)
	require.Less(t, downloaded, mib)
}

// edit is a change to a disk, near its start or near the end of its first segment.
type edit struct {
	Kind         string
	Offset, Size int64
	Seed         uint64
}

var edits = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) edit {
	unit := rapid.SampledFrom([]int64{page, page, 1001}).Draw(t, "unit")
	return edit{
		Kind:   rapid.SampledFrom([]string{"random", "text", "random", "zeros", "hole", "allocate", "resize", "sync"}).Draw(t, "kind"),
		Offset: rapid.SampledFrom([]int64{0, 63 * mib}).Draw(t, "base") + unit*rapid.Int64Range(0, 400).Draw(t, "offset"),
		Size:   unit * rapid.Int64Range(1, 700).Draw(t, "size"),
		Seed:   rapid.Uint64Range(0, 5).Draw(t, "seed"),
	}
}), 1, 8)

func (s *stack) apply(image *local, e edit) {
	file, err := os.OpenFile(filepath.Join(image.GetDir(), "disk.ext4"), os.O_WRONLY, 0)
	require.NoError(s.t, err)
	defer file.Close()
	switch e.Kind {
	case "random":
		_, err = file.WriteAt(random(e.Seed, int(e.Size)), e.Offset)
	case "text":
		_, err = file.WriteAt(bytes.Repeat(random(e.Seed, 1001), int(e.Size/1001)), e.Offset)
	case "zeros":
		_, err = file.WriteAt(make([]byte, e.Size), e.Offset)
	case "hole":
		err = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.Offset, e.Size)
	case "allocate":
		err = unix.Fallocate(int(file.Fd()), 0, e.Offset, e.Size)
	case "resize":
		err = file.Truncate(e.Offset + e.Size)
	case "sync":
		err = file.Sync()
	}
	require.NoError(s.t, err)
}

func TestRandomSnapshotChainsRoundTrip(t *testing.T) {
	for _, option := range []string{"compress=no", "compress-force=zstd", "nodatacow"} {
		t.Run(option, func(t *testing.T) {
			volume := testbed.Btrfs(t, "2G")
			testbed.Run(t, "mount", "-o", "remount,"+option, volume)
			s := newStack(t, volume)
			lineage := []*local{s.imageOf("", "templates/t", random(9, 3*mib))}
			s.store(lineage[0])
			for seed := range 20 {
				image := s.clone(lineage[0], "acme", fmt.Sprint("image-", seed))
				for _, e := range edits.Example(seed) {
					s.apply(image, e)
				}
				relatives := []*local{lineage[0], lineage[len(lineage)/2], lineage[len(lineage)-1]}
				s.store(image, relatives[seed%2:]...)
				s.fetch(image)
				fetched, _ := s.fetch(image, relatives...)
				lineage = slices.Insert(lineage, 0, []*local{image, image, fetched}[seed%3])
			}
		})
	}
}

func TestBadInputIsRefused(t *testing.T) {
	s := newStack(t, testbed.Dir(t))
	for _, name := range []string{"", "a/", "../a", "a.manifest", "a b"} {
		_, err := s.tryStore(s.image("acme", name))
		requireCode(t, codes.InvalidArgument, err)
		_, err = s.Delete(t.Context(), &snapshotterv1.DeleteRequest{Ref: s.image("acme", name).GetRef()})
		requireCode(t, codes.InvalidArgument, err)
	}
	_, err := s.tryStore(s.image("a/b", "name"))
	requireCode(t, codes.InvalidArgument, err)

	image := s.imageOf("acme", "name", []byte("data"))
	_, err = s.tryStore(&local{Ref: image.GetRef(), Dir: "relative"})
	requireCode(t, codes.InvalidArgument, err)
	_, err = s.tryStore(&local{Ref: image.GetRef(), Dir: filepath.Join(s.volume, "missing")})
	requireCode(t, codes.FailedPrecondition, err)
	link := filepath.Join(image.GetDir(), "link")
	require.NoError(t, os.Symlink("disk.ext4", link))
	_, err = s.tryStore(image)
	requireCode(t, codes.InvalidArgument, err)
	require.Empty(t, s.objects("images/*"))

	require.NoError(t, os.Remove(link))
	s.store(image)
	occupied := s.image("acme", "name")
	s.write(occupied, "precious", 0, []byte("x"))
	_, err = s.Fetch(t.Context(), &snapshotterv1.FetchRequest{Image: occupied})
	requireCode(t, codes.FailedPrecondition, err)
	require.FileExists(t, filepath.Join(occupied.GetDir(), "precious"))
}
