package stream

import (
	"context"
	"flag"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

var small = Limits{Buffer: 60, Reserve: 6, Total: 120, Input: 100, Grace: 30 * time.Second}

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line is parsed later, and wins
	m.Run()
}

func always() bool { return true }

// pattern returns n bytes of the test stream, starting at offset.
func pattern(offset uint64, n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = byte((offset + uint64(i)) % 251)
	}
	return data
}

func TestRingKeepsTheNewestBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var r ring
		var model []byte
		for range 30 {
			if rapid.Bool().Draw(t, "resize") {
				r.resize(rapid.IntRange(0, 40).Draw(t, "size"))
			} else {
				data := pattern(r.end, rapid.IntRange(0, len(r.data)).Draw(t, "n"))
				r.write(data)
				model = append(model, data...)
			}
			model = model[max(0, len(model)-len(r.data)):]
			first, second := r.from(r.start)
			require.Equal(t, string(model), string(first)+string(second))
		}
	})
}

func TestReaderThatLosesBytesInFlightMissesNothing(t *testing.T) {
	const size = 2000
	rapid.Check(t, func(t *rapid.T) {
		o := NewPool(small, always).NewOutput()
		o.ReserveReader()
		go func() {
			_, err := o.Writer(Stderr).Write(pattern(0, size))
			o.End(err)
		}()
		reader, err := o.Attach(Offsets{})
		require.NoError(t, err)
		for at := uint64(0); at < size; {
			chunk, err := reader.Next(context.Background())
			require.NoError(t, err)
			require.Zero(t, chunk.Gap)
			require.Equal(t, pattern(at, len(chunk.Data)), chunk.Data)
			at += uint64(len(chunk.Data))
			if at == size || rapid.Bool().Draw(t, "stays") {
				continue
			}
			at -= rapid.Uint64Range(0, min(50, uint64(len(chunk.Data))-1)).Draw(t, "lost")
			old, overlapping := reader, rapid.Bool().Draw(t, "early") && at > 0
			if !overlapping {
				old.Close()
			}
			reader, err = o.Attach(Offsets{Stderr: at})
			require.NoError(t, err)
			if overlapping {
				old.Close()
			}
		}
		_, err = reader.Next(context.Background())
		require.ErrorIs(t, err, io.EOF)
	})
}

func TestGraceRunsOnlyWhileConnected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var connected atomic.Bool
		o := NewPool(small, connected.Load).NewOutput()
		reader, err := o.Attach(Offsets{})
		require.NoError(t, err)
		reader.Close()
		go func() { _, _ = o.Writer(Stdout).Write(pattern(0, 1000)) }()

		time.Sleep(time.Hour)
		connected.Store(true)
		time.Sleep(small.Grace - time.Second)
		require.EqualValues(t, small.Buffer, o.Written()[Stdout])
		time.Sleep(2 * time.Second)
		require.EqualValues(t, 1000, o.Written()[Stdout])

		reader, err = o.Attach(Offsets{})
		require.NoError(t, err)
		chunk, err := reader.Next(t.Context())
		require.NoError(t, err)
		require.EqualValues(t, 1000-small.Buffer, chunk.Gap[Stdout])
	})
}

func TestMemoryIsTakenFromUnreadOutputs(t *testing.T) {
	pool := NewPool(small, always)
	held := pool.NewLosslessOutput(0)
	for i := range 100 {
		o := held
		if i > 0 {
			o = pool.NewOutput()
		}
		_, err := o.Writer(Stdout).Write(pattern(0, small.Buffer))
		require.NoError(t, err)
		require.LessOrEqual(t, pool.used, small.Total)
		require.Zero(t, o.pipes[Stdout].start)
	}
	require.Zero(t, held.pipes[Stdout].start)
}

func TestInterruptedWriteArrivesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, w := io.Pipe()
		in := NewPool(small, always).NewInput(w)
		request := &guestv1.WriteInputRequest{CallId: "call", Data: []byte("abc"), Close: true}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := in.Write(ctx, request)
		require.Error(t, err)
		data, err := io.ReadAll(r)
		require.NoError(t, err)
		require.Equal(t, "abc", string(data))
		offset, err := in.Write(t.Context(), request)
		require.NoError(t, err)
		require.EqualValues(t, 3, offset)
	})
}
