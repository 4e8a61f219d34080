package scrub

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func message(flags byte, payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(payload)))) + payload
}

func TestGRPCMessages(t *testing.T) {
	for coding := range compressors {
		got, err := scrubbed(200, message(0, secret)+message(0, "")+message(1, compress(coding, "<"+secret))+message(0x80, secret),
			"Content-Type", "application/grpc+proto", "Grpc-Encoding", coding)
		require.NoError(t, err, coding)
		assert.Equal(t, message(0, stars)+message(0, "")+message(0, "<"+stars)+message(0x80, stars), got, coding)
	}
}

func TestAMessageDoesNotWaitForTheNext(t *testing.T) {
	sent := message(0, "ends with "+secret[:4])
	got, err := io.ReadAll(sourceOf(secret).messages(io.MultiReader(strings.NewReader(sent), iotest.ErrReader(assert.AnError)), nil))
	require.ErrorIs(t, err, assert.AnError)
	assert.Equal(t, sent, string(got))
}

func TestTheLargestCompressedGRPCMessageIsMasked(t *testing.T) {
	padding := strings.Repeat("0", 16<<20-len(secret))
	got, err := scrubbed(200, message(1, compress("gzip", padding+secret)), "Content-Type", "application/grpc", "Grpc-Encoding", "gzip")
	require.NoError(t, err)
	assert.True(t, got == message(0, padding+stars))
}

func TestBadGRPCMessagesFail(t *testing.T) {
	_, err := scrubbed(200, message(1, compress("gzip", strings.Repeat("0", maxCompressedMessage+1))), "Content-Type", "application/grpc", "Grpc-Encoding", "gzip")
	require.ErrorContains(t, err, "above 16 MiB")
	_, err = scrubbed(200, message(1, compress("gzip", secret)), "Content-Type", "application/grpc")
	require.ErrorContains(t, err, "not announced")
	got, err := scrubbed(200, message(0, secret)[:20], "Content-Type", "application/grpc")
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	assert.Len(t, got, 5)
}

func TestWebSocketMessagesInAnyFragments(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		texts := rapid.SliceOfN(rapid.SampledFrom([]string{"", secret, "a" + secret + "b" + secret[:7], strings.Repeat(secret, 9)}), 1, 4).Draw(t, "texts")
		var wire bytes.Buffer
		pings := 0
		for _, text := range texts {
			for op, last := ws.OpText, false; !last; op = ws.OpContinuation {
				size := rapid.IntRange(0, len(text)).Draw(t, "size")
				last = size == len(text) && rapid.Bool().Draw(t, "last")
				_ = ws.WriteFrame(&wire, ws.NewFrame(op, last, []byte(text[:size])))
				text = text[size:]
				if !last && rapid.Bool().Draw(t, "ping") {
					_ = ws.WriteFrame(&wire, ws.NewPingFrame([]byte(secret)))
					pings++
				}
			}
		}
		masked := sourceOf(secret).frames(&wire)
		for _, text := range texts {
			got, err := wsutil.ReadServerMessage(masked, nil)
			require.NoError(t, err)
			want := slices.Repeat([]wsutil.Message{{OpCode: ws.OpPing, Payload: []byte(stars)}}, len(got)-1)
			require.Equal(t, want, got[:len(want)])
			require.Equal(t, strings.ReplaceAll(text, secret, stars), string(got[len(want)].Payload))
			pings -= len(want)
		}
		require.Zero(t, pings)
	})
}

func TestCompressedWebSocketFramesFail(t *testing.T) {
	frame := ws.NewTextFrame([]byte("packed"))
	frame.Header.Rsv = ws.Rsv(true, false, false)
	got, err := io.ReadAll(sourceOf(secret).frames(bytes.NewReader(ws.MustCompileFrame(frame))))
	require.ErrorContains(t, err, "extension")
	assert.Empty(t, got)
}

func FuzzFraming(f *testing.F) {
	f.Add(message(0, secret) + message(1, compress("gzip", secret)))
	f.Add("\x00" + secret)
	f.Add(string(ws.MustCompileFrame(ws.NewFrame(ws.OpText, false, []byte(secret)))))
	f.Fuzz(func(t *testing.T, wire string) {
		source := sourceOf(secret)
		got, _ := io.ReadAll(source.messages(strings.NewReader(wire), gunzip))
		require.NotContains(t, string(got), secret)

		frames := source.frames(strings.NewReader(wire))
		for header, err := ws.ReadHeader(frames); err == nil; header, err = ws.ReadHeader(frames) {
			payload, _ := io.ReadAll(io.LimitReader(frames, header.Length))
			require.NotContains(t, string(payload), secret)
		}
	})
}
