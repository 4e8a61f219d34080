package audit

import (
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Before the log was chained it was a stream in Redis, which is now only read. A place in
// it is an id, as its milliseconds and then so many bits for its counter.
const counterBits = 20

func unchainedKey(org string) string { return database.OrgKey(org, "audit") }

func unchainedPlace(millis, counter uint64) place { return place{0, millis<<counterBits | counter} }

// unchained reads the stream's records beyond a place.
func (l *Log) unchained(ctx context.Context, org string, from place, newestFirst bool) (found, error) {
	id := fmt.Sprintf("(%d-%d", from.sequence>>counterBits, from.sequence&(1<<counterBits-1))
	messages, err := database.Get(ctx, func() ([]redis.XMessage, error) {
		if newestFirst {
			return l.db.Redis.XRevRangeN(ctx, unchainedKey(org), id, "-", readBatch).Result()
		}
		return l.db.Redis.XRangeN(ctx, unchainedKey(org), id, "+", readBatch).Result()
	})
	if err != nil {
		return found{}, err
	}
	var f found
	for _, message := range messages {
		var millis, counter uint64
		if _, err := fmt.Sscanf(message.ID, "%d-%d", &millis, &counter); err != nil {
			return found{}, err
		}
		data, _ := message.Values["record"].(string)
		entry := &credentialsv1.AuditEntry{}
		if err := record.Unmarshal([]byte(data), entry); err != nil {
			return found{}, err
		}
		f.next = unchainedPlace(millis, counter)
		f.items = append(f.items, item{place: f.next, writeMillis: int64(millis), record: asUnchained(entry.GetRecord())})
	}
	if len(messages) < readBatch {
		f.next, f.last = place{1, segmentStart}, newestFirst
	}
	return f, nil
}

// asUnchained keeps what such a record could hold, so that one put into the stream later
// cannot pass for a chained one or name a caller.
func asUnchained(r *coppicev1.AuditRecord) *coppicev1.AuditRecord {
	return &coppicev1.AuditRecord{
		Time: r.GetTime(), SessionId: r.GetSessionId(), Action: r.GetAction(), Decision: r.GetDecision(), Host: r.GetHost(), Port: r.GetPort(),
		Method: r.GetMethod(), Path: r.GetPath(), QueryNames: r.GetQueryNames(), Secrets: r.GetSecrets(), Scope: r.GetScope(),
		Administrative: r.GetAction() >= coppicev1.AuditAction_AUDIT_ACTION_SET_SECRET,
	}
}
