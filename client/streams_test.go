package client_test

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var command = &coppicev1.Command{Args: []string{"program"}}

func TestRunIsByteExactAcrossOutages(t *testing.T) {
	f := &fake{stdout: noise(9500), stderr: noise(4200), inputClosed: make(chan struct{})}
	input := noise(1 << 20)
	var stdout, stderr bytes.Buffer
	found := 0
	result, err := f.client(t).Run(t.Context(), "s", command, client.Streams{
		Stdin: bytes.NewReader(input), Stdout: &stdout, Stderr: &stderr, OnProcess: func(*coppicev1.Process) { found++ },
	})
	require.NoError(t, err)
	assert.EqualValues(t, 3, result.Exit.GetCode())
	assert.Equal(t, f.stdout, stdout.Bytes())
	assert.Equal(t, f.stderr, stderr.Bytes())
	assert.Equal(t, 1, found)
	ids, received, _ := f.seen()
	assert.True(t, bytes.Equal(input, received))
	assert.Equal(t, []string{ids[0], ids[0]}, ids)
	assert.NotEmpty(t, ids[0])
}

func TestGapsAreReported(t *testing.T) {
	c := (&fake{stdout: noise(500), heldFrom: 200}).client(t)
	result, err := c.Run(t.Context(), "s", command, client.Streams{})
	var gap *client.GapError
	require.ErrorAs(t, err, &gap)
	assert.EqualValues(t, 200, gap.StdoutBytes)
	assert.NotNil(t, result.Exit)

	var lost uint64
	_, err = c.Run(t.Context(), "s", command, client.Streams{OnGap: func(gap *coppicev1.Gap) { lost += gap.GetStdoutBytes() }})
	require.NoError(t, err)
	assert.EqualValues(t, 200, lost)
}

// shortWriter fails, with an error that looks retryable, once it is full.
type shortWriter struct {
	data []byte
	room int
}

func (w *shortWriter) Write(data []byte) (int, error) {
	n := min(len(data), w.room-len(w.data))
	if w.data = append(w.data, data[:n]...); n < len(data) {
		return n, errOutage
	}
	return n, nil
}

func TestAttachResumesAfterAWriterFails(t *testing.T) {
	f := &fake{stdout: noise(3000)}
	c := f.client(t)
	w := &shortWriter{room: 1500}
	result, err := c.Run(t.Context(), "s", command, client.Streams{Stdout: w})
	require.ErrorIs(t, err, errOutage)

	w.room = 3000
	_, err = c.Attach(t.Context(), "s", result.Process.GetId(), result.Cursor, client.Streams{Stdout: w})
	require.NoError(t, err)
	assert.Equal(t, f.stdout, w.data)

	_, err = c.Attach(t.Context(), "s", "p", &coppicev1.Cursor{Epoch: testEpoch - 1}, client.Streams{})
	assert.Equal(t, codes.Aborted, status.Code(err))
}

func TestInputErrors(t *testing.T) {
	f := &fake{inputClosed: make(chan struct{}), inputErr: status.Error(codes.FailedPrecondition, "input is closed")}
	c := f.client(t)
	_, err := c.Run(t.Context(), "s", command, client.Streams{Stdin: iotest.ErrReader(assert.AnError)})
	assert.ErrorIs(t, err, assert.AnError)
	_, err = c.Run(t.Context(), "s", command, client.Streams{Stdin: strings.NewReader("unread")})
	assert.NoError(t, err)
}

func TestTransfersResume(t *testing.T) {
	for _, size := range []int{0, 1, 1 << 20, 6<<20 + 1} {
		f, data := new(fake), noise(size)
		c := f.client(t)
		var progress []uint64
		options := client.TransferOptions{OnProgress: func(n uint64) { progress = append(progress, n) }}
		require.NoError(t, c.Upload(t.Context(), "s", "file", bytes.NewBuffer(data), options))
		ids, _, complete := f.seen()
		assert.True(t, complete)
		assert.Greater(t, len(ids), 1)
		assert.Len(t, slices.Compact(slices.Clone(ids)), 1)
		assert.True(t, slices.IsSorted(progress))
		assert.EqualValues(t, size, slices.Max(progress))

		var back bytes.Buffer
		require.NoError(t, c.Download(t.Context(), "s", "file", &back, options))
		assert.True(t, bytes.Equal(data, back.Bytes()), "%d bytes", size)
	}
}

func TestFailedUploadNeverCompletes(t *testing.T) {
	f := new(fake)
	c := f.client(t)
	truncated := io.MultiReader(bytes.NewReader(noise(1<<20+5)), iotest.ErrReader(io.ErrUnexpectedEOF))
	assert.ErrorIs(t, c.Upload(t.Context(), "s", "file", truncated, client.TransferOptions{}), io.ErrUnexpectedEOF)
	err := c.Upload(t.Context(), "s", "forbidden", bytes.NewReader(noise(8<<20)), client.TransferOptions{})
	assert.Equal(t, codes.PermissionDenied, status.Code(err))
	_, _, complete := f.seen()
	assert.False(t, complete)
}
