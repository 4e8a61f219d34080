package auditlog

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

// link identifies an entry, and thereby all entries before it.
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
		return link{}, status.Error(codes.InvalidArgument, "the earlier head is malformed: it must be a number, a colon and 64 hexadecimal digits")
	}
	return k, nil
}

// verifier checks a log from start to end.
type verifier struct {
	key    chainKey
	result *coppicev1.VerifyAuditLogResponse
	// initial is the state that the log is checked against. The log may have grown since.
	initial state
	earlier link

	expected uint64
	// carry is nil after an entry or segment that could not be read.
	carry                   []byte
	foundHead, foundEarlier bool
	// These describe the latest run of consecutive records that have the same problem.
	runProblem        string
	runFirst, runLast uint64
}

// Verify checks an organisation's whole log. If earlierHead is set, the log must still contain it.
func (l *Log) Verify(ctx context.Context, org, earlierHead string) (*coppicev1.VerifyAuditLogResponse, error) {
	earlier, err := parseLink(earlierHead)
	if err != nil {
		return nil, err
	}
	key, err := l.keys.forOrganisation(ctx, org)
	if err != nil {
		return nil, err
	}
	l.tryCollect(ctx, org)
	local := l.orgState(org)
	if err := local.verifying.acquire(ctx); err != nil {
		return nil, err
	}
	defer local.verifying.release()
	initial, err := l.catchUp(ctx, org)
	if err != nil {
		return nil, err
	}
	c := &verifier{
		key: key, initial: initial, earlier: earlier, expected: 1, carry: key.carry(nil),
		result: &coppicev1.VerifyAuditLogResponse{Segments: initial.mark.GetSegment()},
	}
	c.foundHead = initial.head.GetSequence() == 0 && hmac.Equal(initial.head.GetCarry(), c.carry)
	for at := (position{1, segmentStart}); len(c.result.Problems) < maxProblems; {
		s, err := l.readAfter(ctx, org, at)
		if err != nil {
			return nil, err
		}
		c.block(s.block)
		if at = s.next; s.last || (s.segment > initial.mark.GetSegment() && c.expected > initial.head.GetSequence()) {
			c.end()
			break
		}
		// Stop if the head was tampered with to point far beyond the real end.
		if c.runProblem == missing && c.runLast-c.runFirst > l.capacity {
			break
		}
	}
	c.result.Problems = c.result.Problems[:min(len(c.result.Problems), maxProblems)]
	return c.result, nil
}

func (c *verifier) problem(format string, args ...any) {
	c.result.Problems, c.runProblem = append(c.result.Problems, fmt.Sprintf(format, args...)), ""
}

// recordProblem reports a record's problem, merged with the same problem of the preceding records.
func (c *verifier) recordProblem(sequence uint64, what string) {
	if c.runProblem != what || c.runLast+1 != sequence {
		c.problem("record %d %s", sequence, what)
		c.runProblem, c.runFirst = what, sequence
	} else {
		c.result.Problems[len(c.result.Problems)-1] = fmt.Sprintf("each of the records %d to %d %s", c.runFirst, sequence, what)
	}
	c.runLast = sequence
}

func (c *verifier) block(b block) {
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
	// List relies on the mark's time to skip the archive, so check that too.
	if mark := c.initial.mark; b.segment == mark.GetSegment() && (b.last() != mark.GetSequence() || b.lastEntry().GetWriteMillis() > mark.GetWriteMillis()) {
		c.problem("the archive ends at record %d, and not where or when Redis says", b.last())
	}
}

func (c *verifier) entry(sequence uint64, data []byte) {
	entry, r := decodeEntry(data), &coppicev1.AuditRecord{}
	carry := c.carry
	c.carry = nil
	switch {
	case len(data) == 0:
		c.recordProblem(sequence, missing)
		return
	case entry == nil || proto.Unmarshal(entry.GetRecord(), r) != nil:
		c.recordProblem(sequence, "is damaged")
		return
	case r.GetSequence() != sequence:
		c.recordProblem(sequence, "was not written in that place")
		return
	case carry != nil && !hmac.Equal(entry.GetLink(), c.key.link(carry, sequence, entry)):
		c.recordProblem(sequence, "was changed or inserted, or does not follow the one before")
	}
	c.carry = c.key.carry(entry.GetLink())
	c.result.Records++
	c.result.Head = link{sequence, entry.GetLink()}.String()
	c.foundHead = c.foundHead || (sequence == c.initial.head.GetSequence() && hmac.Equal(c.carry, c.initial.head.GetCarry()))
	c.foundEarlier = c.foundEarlier || (sequence == c.earlier.sequence && hmac.Equal(entry.GetLink(), c.earlier.hash))
	if r.GetAction() == coppicev1.AuditAction_AUDIT_ACTION_GAP {
		c.addGap(r)
	}
}

func (c *verifier) addGap(r *coppicev1.AuditRecord) {
	c.result.Gaps++
	c.result.LatestGaps = append(c.result.LatestGaps[max(0, len(c.result.LatestGaps)+1-latestGaps):], r)
}

func (c *verifier) end() {
	head := c.initial.head
	if !c.foundHead {
		c.problem("the log did not end at record %d, as Redis says: records were removed from its end, or added", head.GetSequence())
	}
	if c.initial.fields > c.initial.backlog()+stateFields {
		c.problem("Redis holds %d entries outside the chain", c.initial.fields-c.initial.backlog()-stateFields)
	}
	if c.earlier.sequence > 0 && !c.foundEarlier {
		c.problem("the log no longer holds the earlier head: record %d is gone or is another, or the head is of another log", c.earlier.sequence)
	}
	if head.GetDropped() > 0 {
		c.addGap(droppedGap(head))
	}
}
