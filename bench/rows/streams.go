package rows

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/client"
)

const (
	largeSize = units.GiB
	// largeFile is not in /tmp, which bare runsc keeps in memory.
	largeFile = "/home/user/large"
	// pageCacheMemory is the session's memory. It is large because the baseline can use the host's page cache.
	pageCacheMemory = 4 * largeSize
)

// pattern is an endless source that costs next to nothing. No hop compresses, but a block of zeros
// would become a hole.
type pattern struct{}

func (pattern) Read(p []byte) (int, error) {
	for i := 0; i < len(p); i += units.KiB {
		p[i] = 1
	}
	return len(p), nil
}

func largeSource() io.Reader { return io.LimitReader(pattern{}, largeSize) }

// sink counts what it is given.
type sink int64

func (s *sink) Write(p []byte) (int, error) {
	*s += sink(len(p))
	return len(p), nil
}

// timedLargeRead times a read of the large file, and checks that all of it arrives.
func timedLargeRead(read func(io.Writer) error) (time.Duration, error) {
	var got sink
	took, err := rig.Timed(func() error { return read(&got) })
	if err == nil && got != largeSize {
		err = fmt.Errorf("%d bytes came, not %d", got, largeSize)
	}
	return took, err
}

func uploadLarge(b *rig.Bench, id string) error {
	return b.Upload(b.Ctx, id, largeFile, largeSource(), client.TransferOptions{})
}

func copyIn(b *rig.Bench) (sample, error) {
	id, err := b.Subject(pageCacheMemory, nil)
	return func() (time.Duration, error) {
		took, err := rig.Timed(func() error { return uploadLarge(b, id) })
		return took, errors.Join(err, b.Exec(id, "rm", largeFile))
	}, err
}

func withLargeFile(do work) setup {
	return func(b *rig.Bench) (sample, error) {
		id, err := b.Subject(pageCacheMemory, nil)
		if err == nil {
			err = uploadLarge(b, id)
		}
		if err == nil {
			_, err = b.FullSnapshot(id)
		}
		return func() (time.Duration, error) { return do(b, id) }, err
	}
}

func copyOut(b *rig.Bench, id string) (time.Duration, error) {
	return timedLargeRead(func(w io.Writer) error { return b.Download(b.Ctx, id, largeFile, w, client.TransferOptions{}) })
}

func catOut(b *rig.Bench, id string) (time.Duration, error) {
	return timedLargeRead(func(w io.Writer) error { return b.ExecTo(w, id, "cat", largeFile) })
}

// writerFunc is told of each piece of output.
type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

// reconnect lasts from making a client until it has a running command's first output.
func reconnect(b *rig.Bench) (sample, error) {
	id, err := b.Subject(0, nil)
	if err != nil {
		return nil, err
	}
	process, err := b.Background(id, "echo started; exec sleep infinity")
	return func() (took time.Duration, _ error) {
		ctx, cancel := context.WithCancel(b.Ctx)
		defer cancel()
		began := time.Now()
		fresh, err := b.NewClient()
		if err != nil {
			return 0, err
		}
		defer fresh.Close()
		_, err = fresh.Attach(ctx, id, process, nil, client.Streams{Stdout: writerFunc(func([]byte) {
			took = time.Since(began)
			cancel()
		})})
		if took == 0 {
			return 0, errors.Join(errors.New("no output came"), err)
		}
		return took, nil
	}, err
}
