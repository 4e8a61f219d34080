// Package storagetest checks a storage plugin's binary against the contract.
package storagetest

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// Plugin describes the plugin to test.
type Plugin struct {
	// Path is the binary.
	Path string
	// Settings creates an empty bucket, and returns the plugin's settings for it.
	Settings func(t *testing.T) map[string]any
}

// Run checks a plugin. Each case has a bucket of its own.
func Run(t *testing.T, plugin Plugin) {
	for name, check := range map[string]func(*bucket){
		"objects of any size come back":         roundTrip,
		"ranges are cut at the object's end":    ranges,
		"an absent object is not found":         absence,
		"conditions are checked":                conditions,
		"one writer of several hosts wins":      race,
		"an unfinished put changes nothing":     unfinishedPut,
		"a reader sees one version":             readDuringWrite,
		"lists are sorted, paged and by prefix": listing,
		"a page and a delete hold a thousand":   batches,
		"bad keys are refused":                  badKeys,
		"unknown settings are refused":          badSettings,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(start(t, pluginhost.Spec{Contract: storage.Contract, Path: plugin.Path, Settings: plugin.Settings(t)}))
		})
	}
}

type bucket struct {
	storage.Client
	t      *testing.T
	ctx    context.Context
	spec   pluginhost.Spec
	plugin *pluginhost.Plugin
}

func start(t *testing.T, spec pluginhost.Spec) *bucket {
	spec.StateDir = t.TempDir()
	plugin, err := pluginhost.Start(spec)
	require.NoError(t, err)
	t.Cleanup(plugin.Close)
	return &bucket{Client: storage.NewClient(plugin), t: t, ctx: t.Context(), spec: spec, plugin: plugin}
}

func (b *bucket) tryPut(header *storagev1.PutHeader, data string) (string, error) {
	header.Size = uint64(len(data))
	return b.Write(b.ctx, header, []byte(data))
}

func (b *bucket) put(key, data string) string {
	version, err := b.tryPut(&storagev1.PutHeader{Key: key}, data)
	require.NoError(b.t, err)
	return version
}

func (b *bucket) get(key string, offset, length uint64) string {
	data, _, err := b.Read(b.ctx, &storagev1.GetRequest{Key: key, Offset: offset, Length: length}, nil)
	require.NoError(b.t, err)
	return string(data)
}

func (b *bucket) keys(prefix string, pageSize uint32) []string {
	var keys []string
	for request := (&storagev1.ListRequest{Prefix: prefix, PageSize: pageSize}); ; {
		page, err := b.List(b.ctx, request)
		require.NoError(b.t, err)
		require.LessOrEqual(b.t, len(page.GetObjects()), min(int(pageSize), storage.MaxBatch))
		for _, object := range page.GetObjects() {
			keys = append(keys, object.GetKey())
		}
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			return keys
		}
	}
}

func (b *bucket) remove(keys ...string) error {
	_, err := b.Delete(b.ctx, &storagev1.DeleteRequest{Keys: keys})
	return err
}

func (b *bucket) requireCode(code codes.Code, err error) {
	b.t.Helper()
	require.Equal(b.t, code, status.Code(err), "%v", err)
}

func ifAbsent() *storagev1.PutHeader {
	return &storagev1.PutHeader{Key: "k", Condition: &storagev1.PutHeader_IfAbsent{IfAbsent: true}}
}

func ifVersion(version string) *storagev1.PutHeader {
	return &storagev1.PutHeader{Key: "k", Condition: &storagev1.PutHeader_IfVersion{IfVersion: version}}
}

func random(size int) string {
	data := make([]byte, size)
	rand.Read(data)
	return string(data)
}

func roundTrip(b *bucket) {
	for _, size := range []int{0, 1, storage.PieceSize, 17<<20 + 1} {
		data := random(size)
		version := b.put("a/b.c", data)
		got, object, err := b.Read(b.ctx, &storagev1.GetRequest{Key: "a/b.c"}, nil)
		require.NoError(b.t, err)
		require.True(b.t, data == string(got), "an object of %d bytes came back changed", size)

		stat, err := b.Stat(b.ctx, &storagev1.StatRequest{Key: "a/b.c"})
		require.NoError(b.t, err)
		page, err := b.List(b.ctx, &storagev1.ListRequest{})
		require.NoError(b.t, err)
		require.Len(b.t, page.GetObjects(), 1)
		for _, described := range []*storagev1.Object{object, stat.GetObject(), page.GetObjects()[0]} {
			require.Equal(b.t, "a/b.c", described.GetKey())
			require.Equal(b.t, version, described.GetVersion())
			require.EqualValues(b.t, size, described.GetSize())
			require.WithinDuration(b.t, time.Now(), described.GetModifyTime().AsTime(), 10*time.Minute)
		}
	}
}

func ranges(b *bucket) {
	b.put("k", "0123456789")
	require.Equal(b.t, "234", b.get("k", 2, 3))
	require.Equal(b.t, "789", b.get("k", 7, 0))
	require.Equal(b.t, "89", b.get("k", 8, 100))
	require.Empty(b.t, b.get("k", 10, 1))
	require.Empty(b.t, b.get("k", 1<<40, 0))
	b.put("empty", "")
	require.Empty(b.t, b.get("empty", 0, 5))
}

func absence(b *bucket) {
	b.put("dir/kept", "x")
	b.put("dir/gone", "x")
	require.NoError(b.t, b.remove("dir/gone", "never", "dir"))
	for _, key := range []string{"never", "dir", "dir/gone", "dir/kept/below"} {
		_, err := b.Stat(b.ctx, &storagev1.StatRequest{Key: key})
		b.requireCode(codes.NotFound, err)
		_, _, err = b.Read(b.ctx, &storagev1.GetRequest{Key: key}, nil)
		b.requireCode(codes.NotFound, err)
	}
	require.Equal(b.t, []string{"dir/kept"}, b.keys("", 10))
}

func conditions(b *bucket) {
	first, err := b.tryPut(ifAbsent(), "one")
	require.NoError(b.t, err)
	_, err = b.tryPut(ifAbsent(), "two")
	b.requireCode(codes.FailedPrecondition, err)
	second, err := b.tryPut(ifVersion(first), "two")
	require.NoError(b.t, err)
	_, err = b.tryPut(ifVersion(first), "old")
	b.requireCode(codes.FailedPrecondition, err)
	require.Equal(b.t, "two", b.get("k", 0, 0))

	require.NoError(b.t, b.remove("k"))
	_, err = b.tryPut(ifVersion(second), "back")
	b.requireCode(codes.FailedPrecondition, err)
}

func race(b *bucket) {
	hosts := []*bucket{b, start(b.t, b.spec)}
	version := ""
	for round := range 5 {
		versions, errs := make([]string, 8), make([]error, 8)
		var writers sync.WaitGroup
		for i := range errs {
			header := ifVersion(version)
			if round == 0 {
				header = ifAbsent()
			}
			writers.Go(func() { versions[i], errs[i] = hosts[i%2].tryPut(header, fmt.Sprint(round, i)) })
		}
		writers.Wait()
		winner := slices.Index(errs, nil)
		require.NotEqual(b.t, -1, winner, "%v", errs)
		for _, err := range slices.Delete(errs, winner, winner+1) {
			b.requireCode(codes.FailedPrecondition, err)
		}
		require.Equal(b.t, fmt.Sprint(round, winner), b.get("k", 0, 0))
		version = versions[winner]
	}
}

func unfinishedPut(b *bucket) {
	b.put("k", "old")
	for _, size := range []uint64{2, 4} {
		_, err := b.Write(b.ctx, &storagev1.PutHeader{Key: "k", Size: size}, []byte("new"))
		b.requireCode(codes.InvalidArgument, err)
	}

	stream, err := b.Put(b.ctx)
	require.NoError(b.t, err)
	require.NoError(b.t, stream.Send(&storagev1.PutRequest{Header: &storagev1.PutHeader{Key: "k", Size: 16 << 20}}))
	for range 16 {
		require.NoError(b.t, stream.Send(&storagev1.PutRequest{Data: make([]byte, storage.PieceSize)}))
	}
	require.Equal(b.t, "old", b.get("k", 0, 0))
	require.NoError(b.t, syscall.Kill(b.plugin.PID(), syscall.SIGKILL))
	b.requireCode(codes.Unavailable, stream.RecvMsg(&storagev1.PutResponse{}))

	next := start(b.t, b.spec)
	require.Equal(b.t, []string{"k"}, next.keys("", 10))
	require.Equal(b.t, "old", next.get("k", 0, 0))
}

func readDuringWrite(b *bucket) {
	old := random(24 << 20)
	b.put("k", old)
	stream, err := b.Get(b.ctx, &storagev1.GetRequest{Key: "k"})
	require.NoError(b.t, err)
	var got []byte
	for first := true; len(got) < len(old); first = false {
		piece, err := stream.Recv()
		if !first && status.Code(err) == codes.Unavailable {
			return // A store may abort the read of a version that has been replaced.
		}
		require.NoError(b.t, err)
		if got = append(got, piece.GetData()...); first {
			b.put("k", strings.Repeat("n", len(old)))
		}
	}
	require.True(b.t, old == string(got), "the reader saw two versions")
}

func listing(b *bucket) {
	// '-' and '.' sort before '/', and '0' after it.
	keys := []string{"B", "a-b", "a.b", "a/b/c", "a/b/d", "a/c", "a0", "ab/c", "b"}
	for _, key := range slices.Backward(keys) {
		b.put(key, key)
	}
	for _, prefix := range []string{"", "a", "a/", "a/b", "a/b/", "a/b/c", "ab", "c", "b/", "../", "/"} {
		var want []string
		for _, key := range keys {
			if strings.HasPrefix(key, prefix) {
				want = append(want, key)
			}
		}
		for _, pageSize := range []uint32{1, 2, 100} {
			require.Equal(b.t, want, b.keys(prefix, pageSize), "prefix %q in pages of %d", prefix, pageSize)
		}
	}
}

func batches(b *bucket) {
	keys := make([]string, storage.MaxBatch+1)
	errs := make([]error, len(keys))
	var writers sync.WaitGroup
	for first := range 16 {
		writers.Go(func() {
			for i := first; i < len(keys); i += 16 {
				keys[i] = fmt.Sprintf("many/%04d", i)
				_, errs[i] = b.tryPut(&storagev1.PutHeader{Key: keys[i]}, "")
			}
		})
	}
	writers.Wait()
	require.Equal(b.t, make([]error, len(keys)), errs)
	require.Equal(b.t, keys, b.keys("", 5000))
	b.requireCode(codes.InvalidArgument, b.remove(keys...))
	require.NoError(b.t, b.remove(keys[1:]...))
	require.Equal(b.t, keys[:1], b.keys("", 10))
}

func badKeys(b *bucket) {
	word := strings.Repeat("w", 200)
	for _, key := range []string{"", "/a", "a/", "a//b", "../a", "a/../b", ".a", "a b", "a\n", word + "w", (strings.Repeat(word+"/", 4) + word)[:storage.MaxKeyLength+1]} {
		_, err := b.tryPut(&storagev1.PutHeader{Key: key}, "x")
		b.requireCode(codes.InvalidArgument, err)
		_, _, err = b.Read(b.ctx, &storagev1.GetRequest{Key: key}, nil)
		b.requireCode(codes.InvalidArgument, err)
		_, err = b.Stat(b.ctx, &storagev1.StatRequest{Key: key})
		b.requireCode(codes.InvalidArgument, err)
		b.requireCode(codes.InvalidArgument, b.remove(key))
	}
	b.put((strings.Repeat(word+"/", 4) + word)[:storage.MaxKeyLength], "x")
	_, err := b.Write(b.ctx, &storagev1.PutHeader{Key: "large", Size: storage.MaxObjectSize + 1}, nil)
	b.requireCode(codes.InvalidArgument, err)
	require.ErrorContains(b.t, err, "4 GiB")
}

func badSettings(b *bucket) {
	spec := b.spec
	spec.Settings = map[string]any{"no_such_setting": true}
	_, err := pluginhost.Start(spec)
	b.requireCode(codes.InvalidArgument, err)
	require.ErrorContains(b.t, err, "no_such_setting")
}
