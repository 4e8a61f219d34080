package auditlog

import (
	"context"
	"fmt"

	"github.com/klauspost/compress/zstd"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/rpc"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
)

const (
	// maxSegmentEntries records of the largest size fit in maxSegmentBytes.
	maxSegmentEntries = 2048
	maxSegmentBytes   = 32 << 20

	// segmentFormat is the first byte of a segment. The rest is encrypted.
	segmentFormat = 1

	missing = "is missing"
)

// Neither can fail with these options.
var (
	compressor, _   = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithLowerEncoderMem(true))
	decompressor, _ = zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxSegmentBytes))
)

func (l *Log) segmentSize() uint64 { return min(maxSegmentEntries, max(1, l.capacity/4)) }

// putSegment writes a block to the archive. It fails with AlreadyExists if the segment has been written.
func (l *Log) putSegment(ctx context.Context, org string, b block) error {
	key, err := l.keys.forOrganisation(ctx, org)
	if err != nil {
		return err
	}
	aead, err := key.segmentCipher(b.segment)
	if err != nil {
		return err
	}
	plain, err := record.Marshal(&recordv1.AuditSegment{FirstSequence: b.first, Entries: b.entries})
	if err != nil {
		return err
	}
	data := aead.Seal([]byte{segmentFormat}, nil, compressor.EncodeAll(plain, nil), nil)
	_, err = l.bucket.PutSegment(ctx, &snapshotterv1.PutSegmentRequest{Organisation: org, Number: b.segment, Data: data})
	return rpc.Wrap(err, "write to the audit log's archive")
}

// readSegment reads a segment. A missing or damaged segment is not an error, and is described in the
// block's problem.
func (l *Log) readSegment(ctx context.Context, org string, number uint64) (block, error) {
	key, err := l.keys.forOrganisation(ctx, org)
	if err != nil {
		return block{}, err
	}
	response, err := l.bucket.GetSegment(ctx, &snapshotterv1.GetSegmentRequest{Organisation: org, Number: number}, grpc.MaxCallRecvMsgSize(maxSegmentBytes))
	data := response.GetData()
	switch code := status.Code(err); {
	case code == codes.NotFound:
		return block{segment: number, problem: missing}, nil
	case code == codes.DataLoss, err == nil && len(data) == 0:
		return block{segment: number, problem: "is damaged, or was replaced"}, nil
	case err != nil:
		return block{}, rpc.Wrap(err, "read the audit log's archive")
	case data[0] != segmentFormat:
		return block{segment: number, problem: fmt.Sprintf("has format %d: it was replaced, or was written by a newer Coppice", data[0])}, nil
	}
	aead, err := key.segmentCipher(number)
	if err != nil {
		return block{}, err
	}
	b, segment := block{segment: number}, &recordv1.AuditSegment{}
	if data, err = aead.Open(nil, nil, data[1:], nil); err != nil {
		b.problem = "was changed or replaced"
	} else if data, err = decompressor.DecodeAll(data, nil); err != nil {
		return block{}, err
	} else if err := record.Unmarshal(data, segment); err != nil {
		return block{}, err
	}
	b.first, b.entries = segment.GetFirstSequence(), segment.GetEntries()
	return b, nil
}
