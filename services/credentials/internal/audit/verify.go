package audit

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	maxProblems = 100
	latestGaps  = 20
)

// link names an entry, and with it all before it.
type link struct {
	sequence uint64
	hash     []byte
}

func (k link) String() string { return fmt.Sprintf("%d:%x", k.sequence, k.hash) }

func parseLink(text string) (k link, _ error) {
	if text == "" {
		return link{}, nil
	}
	if _, err := fmt.Sscanf(text, "%d:%x", &k.sequence, &k.hash); err != nil || k.sequence == 0 || len(k.hash) != sha256.Size || k.String() != text {
		return link{}, status.Error(codes.InvalidArgument, "the earlier head is not one that a check printed: it is a number, a colon and 64 hexadecimal digits")
	}
	return k, nil
}

// check is one pass over a log.
type check struct {
	key    chainKey
	result *coppicev1.VerifyAuditLogResponse
	// began is the state that the log is held to. It may have grown since.
	began   state
	earlier link

	expected uint64
	// carry is nil after something that could not be read.
	carry                 []byte
	metHead, metEarlier   bool
	runWhat               string
	runFirst, runSequence uint64
}

// Verify checks an organisation's whole log, and that it still holds an earlier head, if any.
func (l *Log) Verify(ctx context.Context, org, earlierHead string) (*coppicev1.VerifyAuditLogResponse, error) {
	earlier, err := parseLink(earlierHead)
	if err != nil {
		return nil, err
	}
	key, err := l.keeper.keyOf(ctx, org)
	if err != nil {
		return nil, err
	}
	own := l.local(org)
	if err := own.verifying.take(ctx); err != nil {
		return nil, err
	}
	defer own.verifying.release()
	began, err := l.catchUp(ctx, org)
	if err != nil {
		return nil, err
	}
	c := &check{
		key: key, began: began, earlier: earlier, expected: 1, carry: key.carry(nil),
		result: &coppicev1.VerifyAuditLogResponse{Segments: began.mark.GetSegment()},
	}
	c.metHead = began.head.GetSequence() == 0 && hmac.Equal(began.head.GetCarry(), c.carry)
	for at := (place{1, segmentStart}); len(c.result.Problems) < maxProblems; {
		s, err := l.after(ctx, org, at)
		if err != nil {
			return nil, err
		}
		c.block(s.block)
		if at = s.next; s.last || (s.segment > began.mark.GetSegment() && c.expected > began.head.GetSequence()) {
			c.end()
			break
		}
		// A head that was set far ahead would take for ever to reach.
		if c.runWhat == missing && c.runSequence-c.runFirst > l.capacity {
			break
		}
	}
	c.result.Problems = c.result.Problems[:min(len(c.result.Problems), maxProblems)]
	return c.result, nil
}

func (c *check) problem(format string, args ...any) {
	c.result.Problems, c.runWhat = append(c.result.Problems, fmt.Sprintf(format, args...)), ""
}

// flaw reports a record's problem, as one with those of the records just before it.
func (c *check) flaw(sequence uint64, what string) {
	if c.runWhat != what || c.runSequence+1 != sequence {
		c.problem("record %d %s", sequence, what)
		c.runWhat, c.runFirst = what, sequence
	} else {
		c.result.Problems[len(c.result.Problems)-1] = fmt.Sprintf("each of the records %d to %d %s", c.runFirst, sequence, what)
	}
	c.runSequence = sequence
}

func (c *check) block(b block) {
	if b.problem != "" {
		c.problem("segment %d of the archive %s", b.segment, b.problem)
		c.carry = nil
		return
	}
	if len(b.entries) == 0 {
		return
	}
	if b.first > c.expected {
		c.problem("the records %d to %d cannot be read", c.expected, b.first-1)
		c.carry = nil
	} else if b.first < c.expected {
		c.problem("after record %d the log goes back to %d: Redis was set back to an earlier state", c.expected-1, b.first)
		c.carry = nil
	}
	for i, data := range b.entries {
		c.entry(b.first+uint64(i), data)
	}
	c.expected = b.last() + 1
	// Lists trust the mark's time, to leave out the archive.
	if mark := c.began.mark; b.segment == mark.GetSegment() && (b.last() != mark.GetSequence() || b.lastEntry().GetWriteMillis() > mark.GetWriteMillis()) {
		c.problem("the archive ends at record %d, and not where or when Redis says", b.last())
	}
}

func (c *check) entry(sequence uint64, data []byte) {
	entry, r := decodeEntry(data), &coppicev1.AuditRecord{}
	carry := c.carry
	c.carry = nil
	switch {
	case len(data) == 0:
		c.flaw(sequence, missing)
		return
	case entry == nil || proto.Unmarshal(entry.GetRecord(), r) != nil:
		c.flaw(sequence, "is damaged")
		return
	case r.GetSequence() != sequence:
		c.flaw(sequence, "was not written in that place")
		return
	case carry != nil && !hmac.Equal(entry.GetLink(), c.key.link(carry, sequence, entry)):
		c.flaw(sequence, "was changed or inserted, or does not follow the one before")
	}
	c.carry = c.key.carry(entry.GetLink())
	c.result.Records++
	c.result.Head = link{sequence, entry.GetLink()}.String()
	c.metHead = c.metHead || (sequence == c.began.head.GetSequence() && hmac.Equal(c.carry, c.began.head.GetCarry()))
	c.metEarlier = c.metEarlier || (sequence == c.earlier.sequence && hmac.Equal(entry.GetLink(), c.earlier.hash))
	if r.GetAction() == coppicev1.AuditAction_AUDIT_ACTION_GAP {
		c.gap(r)
	}
}

func (c *check) gap(r *coppicev1.AuditRecord) {
	c.result.Gaps++
	c.result.LatestGaps = append(c.result.LatestGaps[max(0, len(c.result.LatestGaps)+1-latestGaps):], r)
}

func (c *check) end() {
	const stateFields = 2
	head := c.began.head
	if !c.metHead {
		c.problem("the log did not end at record %d, as Redis says: records were removed from its end, or added", head.GetSequence())
	}
	if c.began.fields > c.began.backlog()+stateFields {
		c.problem("Redis holds %d entries outside the chain", c.began.fields-c.began.backlog()-stateFields)
	}
	if c.earlier.sequence > 0 && !c.metEarlier {
		c.problem("the log no longer holds the earlier head: record %d is gone or is another, or the head is of another log", c.earlier.sequence)
	}
	if head.GetDropped() > 0 {
		c.gap(droppedGap(head))
	}
}
