package stream

import (
	"fmt"
	"io"
	"testing"
	"testing/synctest"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

func TestOutputLimits(t *testing.T) {
	pool, full := NewPool(DefaultLimits, always), make([]byte, 6*units.MiB)
	write := func(o *Output, data []byte) *Output {
		_, err := o.Writer(Stdout).Write(data)
		require.NoError(t, err)
		return o
	}
	lost := func(o *Output) int { return int(o.pipes[Stdout].start) }
	var all []*Output
	for range 48 / 6 {
		all = append(all, write(pool.NewOutput(), full))
	}
	assert.Zero(t, lost(all[0]))
	assert.Equal(t, 1, lost(write(all[7], []byte{0})), "one output holds 6 MiB")

	assert.Zero(t, lost(write(pool.NewOutput(), []byte{0})))
	assert.Equal(t, len(full)-16*units.KiB, lost(all[0]), "the oldest makes room")
	assert.Zero(t, lost(all[1]))
}

func TestPendingInputLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, w := io.Pipe()
		in := NewPool(DefaultLimits, always).NewInput(w)
		go func() {
			_, err := in.Write(t.Context(), &guestv1.WriteInputRequest{Data: make([]byte, 32*units.MiB), Close: true})
			assert.NoError(t, err)
		}()
		synctest.Wait()
		_, err := in.Write(t.Context(), &guestv1.WriteInputRequest{Data: []byte{0}})
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.ErrorContains(t, err, "32 MiB")
		read, err := io.Copy(io.Discard, r)
		require.NoError(t, err)
		assert.EqualValues(t, 32*units.MiB, read)
		synctest.Wait()
	})
}

func TestRememberedAppendLimit(t *testing.T) {
	for later, again := range map[int]int{4095: 0, 4096: 1} {
		r, w := io.Pipe()
		go func() { _, _ = io.Copy(io.Discard, r) }()
		in := NewPool(DefaultLimits, always).NewInput(w)
		add := func(call int) {
			_, err := in.Write(t.Context(), &guestv1.WriteInputRequest{CallId: fmt.Sprint(call), Data: []byte{0}})
			require.NoError(t, err)
		}
		for call := range 1 + later {
			add(call)
		}
		add(0)
		assert.EqualValues(t, 1+later+again, in.Offset())
		require.NoError(t, w.Close())
	}
}
