package audit

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// A page ends after so many reads or records, however few of them passed.
	maxReads, maxRead = 48, 20_000
	// maxPageBytes keeps a page within gRPC's usual limit.
	maxPageBytes = 3 << 20

	// clockSlack is how far another host's clock may be ahead.
	clockSlack = 5 * time.Minute
	// maxLateness is how long after a list's end time it still looks for a record that had waited.
	maxLateness = time.Hour
)

var tokenPattern = regexp.MustCompile(`^([1-9]\d{0,17})\.(\d{1,20})$`)

func (p place) token() string { return fmt.Sprint(p.segment, ".", p.sequence) }

func parseToken(token string) (place, error) {
	parts := tokenPattern.FindStringSubmatch(token)
	if parts != nil {
		segment, _ := strconv.ParseUint(parts[1], 10, 64)
		if sequence, err := strconv.ParseUint(parts[2], 10, 64); err == nil {
			return place{segment, sequence}, nil
		}
	}
	return place{}, status.Error(codes.InvalidArgument, "the page token is not one that a list returned")
}

// item is a record, and the place from which to go on after it.
type item struct {
	place       place
	writeMillis int64
	record      *coppicev1.AuditRecord
}

// found is a step's records, in the order of the walk.
type found struct {
	items []item
	// unreadable stands for a segment that is missing or damaged.
	unreadable *coppicev1.AuditRecord
	next       place
	last       bool
}

// listing is one request's walk through a log.
type listing struct {
	*Log
	org string
	req *coppicev1.ListAuditRecordsRequest
	// Entries written outside these times cannot pass.
	since, until time.Time
}

// List returns up to size of the records that a caller may see and that pass a request's filters.
func (l *Log) List(ctx context.Context, org string, caller *coppicev1.Caller, req *coppicev1.ListAuditRecordsRequest, size int) (*coppicev1.ListAuditRecordsResponse, error) {
	w := listing{Log: l, org: org, req: req, since: req.GetStartTime().AsTime().Add(-clockSlack), until: time.Now().AddDate(100, 0, 0)}
	if req.GetEndTime() != nil {
		w.until = req.GetEndTime().AsTime().Add(maxLateness)
	}
	at, err := w.start(ctx)
	if err != nil {
		return nil, err
	}
	page, read, bytes := &coppicev1.ListAuditRecordsResponse{}, 0, 0
	for reads := 0; reads < maxReads && read < maxRead && len(page.Records) < size; reads++ {
		f, err := w.read(ctx, at)
		if err != nil && len(page.Records) > 0 {
			break // What Redis has is of use while the bucket is away.
		} else if err != nil {
			return nil, err
		}
		if f.unreadable != nil && sees(caller, f.unreadable) {
			page.Records = append(page.Records, f.unreadable)
		}
		for _, next := range f.items {
			if w.beyond(next) {
				return page, nil
			}
			if len(page.Records) == size || bytes > maxPageBytes {
				page.NextPageToken = at.token()
				return page, nil
			}
			if at = next.place; sees(caller, next.record) && passes(next.record, req) {
				page.Records, bytes = append(page.Records, next.record), bytes+proto.Size(next.record)
			}
		}
		if f.last {
			return page, nil
		}
		at, read = f.next, read+len(f.items)
	}
	page.NextPageToken = at.token()
	return page, nil
}

func (w listing) start(ctx context.Context) (place, error) {
	switch {
	case w.req.GetPageToken() != "":
		return parseToken(w.req.GetPageToken())
	case w.req.GetNewestFirst():
		segment, err := w.seek(ctx, w.org, w.until, false)
		if w.req.GetEndTime() == nil {
			segment = segmentEnd // Wherever the log ends by the time that it is read.
		}
		return place{segment, segmentEnd}, err
	case w.req.GetStartTime() != nil:
		segment, err := w.seek(ctx, w.org, w.since, true)
		return place{segment, segmentStart}, err
	}
	return place{1, segmentStart}, nil
}

// beyond reports whether the walk has left the request's times behind.
func (w listing) beyond(next item) bool {
	if w.req.GetNewestFirst() {
		return next.writeMillis < w.since.UnixMilli()
	}
	return next.writeMillis > w.until.UnixMilli()
}

func (w listing) read(ctx context.Context, from place) (found, error) {
	var s step
	var err error
	if w.req.GetNewestFirst() {
		s, err = w.before(ctx, w.org, from, w.since)
	} else {
		s, err = w.after(ctx, w.org, from)
	}
	f := found{next: s.next, last: s.last}
	if s.problem != "" {
		f.unreadable = gap(0, fmt.Sprintf("segment %d of the archive %s: run `coppice audit verify`", s.segment, s.problem))
	}
	for i, data := range s.entries {
		// One that cannot be read is for Verify to report.
		if entry, r := decodeEntry(data), (&coppicev1.AuditRecord{}); entry != nil && proto.Unmarshal(entry.GetRecord(), r) == nil {
			f.items = append(f.items, item{place: place{s.segment, s.first + uint64(i)}, writeMillis: entry.GetWriteMillis(), record: r})
		}
	}
	if w.req.GetNewestFirst() {
		slices.Reverse(f.items)
	}
	return f, err
}
