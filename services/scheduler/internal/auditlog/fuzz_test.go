package auditlog

import (
	"bytes"
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

func FuzzTokenAndHead(f *testing.F) {
	for _, text := range []string{"1.0", "12.18446744073709551615", "0.1", "7:" + strings.Repeat("ab", 32), "7:ab"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if at, err := parseToken(text); err == nil {
			require.NotZero(t, at.segment)
			again, err := parseToken(at.token())
			require.NoError(t, err)
			require.Equal(t, at, again)
		}
		if head, err := parseLink(text); err == nil && text != "" {
			require.NotZero(t, head.sequence)
			require.Equal(t, text, head.String())
		}
	})
}

// oneSegment answers for every number with what was put last.
type oneSegment struct {
	snapshotterv1.ArchiveServiceClient
	data []byte
}

func (b *oneSegment) PutSegment(_ context.Context, req *snapshotterv1.PutSegmentRequest, _ ...grpc.CallOption) (*snapshotterv1.PutSegmentResponse, error) {
	b.data = req.GetData()
	return nil, nil
}

func (b *oneSegment) GetSegment(context.Context, *snapshotterv1.GetSegmentRequest, ...grpc.CallOption) (*snapshotterv1.GetSegmentResponse, error) {
	return &snapshotterv1.GetSegmentResponse{Data: b.data}, nil
}

// A segment can be read only if it is unchanged, and only under its own organisation and number.
func FuzzSegment(f *testing.F) {
	f.Add([]byte("one,two"), uint(0), []byte{})
	f.Add([]byte{}, uint(0), []byte{2})
	f.Add([]byte("one"), uint(20), []byte("x"))
	f.Fuzz(func(t *testing.T, entries []byte, at uint, readRedis []byte) {
		bucket := &oneSegment{}
		l := &Log{keys: &keyCache{service: &fakeCredentials{}}, bucket: bucket}
		written := block{segment: 1, first: 5, entries: bytes.Split(append(entries, 'x'), []byte(","))}
		require.NoError(t, l.putSegment(t.Context(), "a", written))
		opens := func(org string, number uint64) bool {
			read, err := l.readSegment(t.Context(), org, number)
			require.NoError(t, err)
			if read.problem == "" {
				require.Equal(t, written, read)
			} else {
				require.Empty(t, read.entries)
			}
			return read.problem == ""
		}
		require.Equal(t, []bool{true, false, false}, []bool{opens("a", 1), opens("a", 2), opens("b", 1)})

		whole := bucket.data
		bucket.data = append(bytes.Clone(whole[:at%uint(len(whole))]), readRedis...)
		require.Equal(t, bytes.Equal(whole, bucket.data), opens("a", 1))
	})
}
