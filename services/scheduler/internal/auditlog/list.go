package auditlog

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
	// A page ends after this many reads or records, even if few of them matched the filter.
	maxReads, maxRead = 48, 20_000
	// maxPageBytes keeps a page within gRPC's usual limit.
	maxPageBytes = 3 << 20

	// clockSlack is how far another host's clock may be ahead.
	clockSlack = 5 * time.Minute
	// maxLateness is how long a record may have been queued before it was written. A list searches this
	// far beyond its end time.
	maxLateness = time.Hour
)

var tokenPattern = regexp.MustCompile(`^([1-9]\d{0,17})\.(\d{1,20})$`)

func (p position) token() string { return fmt.Sprint(p.segment, ".", p.sequence) }

func parseToken(token string) (position, error) {
	parts := tokenPattern.FindStringSubmatch(token)
	if parts != nil {
		segment, _ := strconv.ParseUint(parts[1], 10, 64)
		if sequence, err := strconv.ParseUint(parts[2], 10, 64); err == nil {
			return position{segment, sequence}, nil
		}
	}
	return position{}, status.Error(codes.InvalidArgument, "the page token is not one that a list returned")
}

// item is a record and its position in the log.
type item struct {
	position    position
	writeMillis int64
	record      *coppicev1.AuditRecord
}

// decodedStep holds the records of one step, in the order in which they are listed.
type decodedStep struct {
	items []item
	// unreadable is a gap record that takes the place of a missing or damaged segment.
	unreadable *coppicev1.AuditRecord
	next       position
	last       bool
}

// listing is the state of one List call.
type listing struct {
	*Log
	org string
	req *coppicev1.ListAuditRecordsRequest
	// Only entries that were written between these times can match.
	since, until time.Time
}

// List returns up to size records that the caller may see and that match the request's filters.
func (l *Log) List(ctx context.Context, org string, caller *coppicev1.Caller, req *coppicev1.ListAuditRecordsRequest, size int) (*coppicev1.ListAuditRecordsResponse, error) {
	w := listing{Log: l, org: org, req: req, since: req.GetStartTime().AsTime().Add(-clockSlack), until: time.Now().AddDate(100, 0, 0)}
	if req.GetEndTime() != nil {
		w.until = req.GetEndTime().AsTime().Add(maxLateness)
	}
	l.tryCollect(ctx, org)
	at, err := w.start(ctx)
	if err != nil {
		return nil, err
	}
	page, read, bytes := &coppicev1.ListAuditRecordsResponse{}, 0, 0
	for reads := 0; reads < maxReads && read < maxRead && len(page.Records) < size; reads++ {
		f, err := w.read(ctx, at)
		if err != nil && len(page.Records) > 0 {
			break // Return the records from Redis even if the bucket is unavailable.
		} else if err != nil {
			return nil, err
		}
		if f.unreadable != nil && visibleTo(caller, f.unreadable) {
			page.Records = append(page.Records, f.unreadable)
		}
		for _, next := range f.items {
			if w.pastTimeRange(next) {
				return page, nil
			}
			if len(page.Records) == size || bytes > maxPageBytes {
				page.NextPageToken = at.token()
				return page, nil
			}
			if at = next.position; visibleTo(caller, next.record) && matchesFilter(next.record, req) {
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

func (w listing) start(ctx context.Context) (position, error) {
	switch {
	case w.req.GetPageToken() != "":
		return parseToken(w.req.GetPageToken())
	case w.req.GetNewestFirst():
		segment, err := w.seek(ctx, w.org, w.until, false)
		if w.req.GetEndTime() == nil {
			segment = segmentEnd // Start at the end of the log, even if it has grown since the seek.
		}
		return position{segment, segmentEnd}, err
	case w.req.GetStartTime() != nil:
		segment, err := w.seek(ctx, w.org, w.since, true)
		return position{segment, segmentStart}, err
	}
	return position{1, segmentStart}, nil
}

// pastTimeRange reports whether the listing has moved beyond the requested time range.
func (w listing) pastTimeRange(next item) bool {
	if w.req.GetNewestFirst() {
		return next.writeMillis < w.since.UnixMilli()
	}
	return next.writeMillis > w.until.UnixMilli()
}

func (w listing) read(ctx context.Context, from position) (decodedStep, error) {
	var s step
	var err error
	if w.req.GetNewestFirst() {
		s, err = w.readBefore(ctx, w.org, from, w.since)
	} else {
		s, err = w.readAfter(ctx, w.org, from)
	}
	f := decodedStep{next: s.next, last: s.last}
	if s.problem != "" {
		f.unreadable = gapRecord(0, fmt.Sprintf("segment %d of the archive %s: run `coppice audit verify`", s.segment, s.problem))
	}
	for i, data := range s.entries {
		// Skip damaged entries. Verify reports them.
		if entry, r := decodeEntry(data), (&coppicev1.AuditRecord{}); entry != nil && proto.Unmarshal(entry.GetRecord(), r) == nil {
			f.items = append(f.items, item{position: position{s.segment, s.first + uint64(i)}, writeMillis: entry.GetWriteMillis(), record: r})
		}
	}
	if w.req.GetNewestFirst() {
		slices.Reverse(f.items)
	}
	return f, err
}
