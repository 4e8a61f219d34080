// Package audit keeps each organisation's newest audit records in a Redis stream.
package audit

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	maxBatch = 1000
	// A page ends after reading so many records, however few of them passed.
	maxRead   = 20_000
	readBatch = 500
	// clockSlack is how far a gateway's clock may be ahead of Redis's.
	clockSlack = 5 * time.Minute

	// A guest chooses much of a record, and these keep it to about 2 KiB.
	maxText       = 512
	maxWord       = 32
	maxQueryNames = 16
)

var tokenPattern = regexp.MustCompile(`^\d{1,18}-\d{1,18}$`)

// Log is the records of all organisations.
type Log struct {
	DB *database.DB
	// Kept is about how many are kept of each.
	Kept uint32
}

// Add makes a record part of a transaction.
func (l Log) Add(txn *database.Txn, r *coppicev1.AuditRecord) {
	r.Time = cmp.Or(r.GetTime(), timestamppb.Now())
	r.Host, r.Method, r.Path = clip(r.GetHost(), maxText), clip(r.GetMethod(), maxWord), clip(r.GetPath(), maxText)
	r.QueryNames = r.GetQueryNames()[:min(len(r.GetQueryNames()), maxQueryNames)]
	for i, name := range r.GetQueryNames() {
		r.QueryNames[i] = clip(name, maxWord)
	}
	if d := r.GetDecision(); d != nil {
		d.Rule, d.Reason = clip(d.GetRule(), maxText), clip(d.GetReason(), maxText)
	}
	txn.Do("XADD", txn.Key("audit"), "MAXLEN", "~", l.Kept, "*", "record", txn.Encode(&credentialsv1.AuditEntry{Record: r}))
}

func clip(text string, bytes int) string {
	if len(text) <= bytes {
		return text
	}
	return strings.ToValidUTF8(text[:bytes], "") + "…"
}

// Append keeps a batch, unless one with its id was kept lately.
func (l Log) Append(ctx context.Context, org, batchID string, records []*coppicev1.AuditRecord) error {
	if len(records) > maxBatch {
		return status.Errorf(codes.InvalidArgument, "a batch has at most %d records", maxBatch)
	}
	txn := l.DB.Begin(org, fmt.Sprintf("audit-%x", sha256.Sum256([]byte(cmp.Or(batchID, rand.Text())))))
	for _, r := range records {
		l.Add(txn, r)
	}
	return txn.Commit(ctx)
}

// List returns up to size of the records that pass a request's filters.
func (l Log) List(ctx context.Context, org string, req *coppicev1.ListAuditRecordsRequest, size int) (*coppicev1.ListAuditRecordsResponse, error) {
	after := req.GetPageToken()
	if after == "" {
		after = fmt.Sprint(max(0, req.GetStartTime().AsTime().Add(-clockSlack).UnixMilli()), "-0")
	} else if !tokenPattern.MatchString(after) {
		return nil, status.Error(codes.InvalidArgument, "the page token is not one that a list returned")
	}
	page := &coppicev1.ListAuditRecordsResponse{}
	for range maxRead / readBatch {
		messages, err := database.Get(ctx, func() ([]redis.XMessage, error) {
			return l.DB.Redis.XRangeN(ctx, database.OrgKey(org, "audit"), "("+after, "+", readBatch).Result()
		})
		if err != nil {
			return nil, err
		}
		for _, message := range messages {
			if len(page.Records) == size {
				page.NextPageToken = after
				return page, nil
			}
			data, _ := message.Values["record"].(string)
			entry := &credentialsv1.AuditEntry{}
			if err := record.Unmarshal([]byte(data), entry); err != nil {
				return nil, err
			}
			if after = message.ID; passes(entry.GetRecord(), req) {
				page.Records = append(page.Records, entry.GetRecord())
			}
		}
		if len(messages) < readBatch {
			return page, nil
		}
	}
	page.NextPageToken = after
	return page, nil
}

func passes(r *coppicev1.AuditRecord, filter *coppicev1.ListAuditRecordsRequest) bool {
	return (filter.GetSession() == "" || filter.GetSession() == r.GetSessionId()) &&
		(filter.GetHost() == "" || covers(filter.GetHost(), r.GetHost())) &&
		(filter.GetSecret() == "" || slices.Contains(r.GetSecrets(), filter.GetSecret())) &&
		(filter.GetVerdict() == 0 || filter.GetVerdict() == r.GetDecision().GetVerdict()) &&
		(filter.GetAction() == 0 || filter.GetAction() == r.GetAction()) &&
		!r.GetTime().AsTime().Before(filter.GetStartTime().AsTime())
}

// covers matches a host by its name, or by *.DOMAIN.
func covers(pattern, host string) bool {
	pattern, host = strings.ToLower(pattern), strings.ToLower(host)
	return host == pattern || strings.HasPrefix(pattern, "*.") && strings.HasSuffix(host, pattern[1:])
}
