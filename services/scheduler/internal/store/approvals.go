package store

import (
	"context"
	"encoding/hex"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/timeindex"
)

const (
	// approvalsChanged is a notice that no session's id is.
	approvalsChanged = "approvals"
	approvalBatch    = 32
)

// Approval is an approval's record.
type Approval struct {
	*coppicev1.Approval
	Record *recordv1.Approval
}

// Pending reports whether it waits for a person.
func (a *Approval) Pending() bool {
	return a.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_PENDING
}

// Approved reports whether a person has allowed it.
func (a *Approval) Approved() bool {
	return a.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_APPROVED
}

// Open reports whether it has yet to let its request go, and still may.
func (a *Approval) Open() bool {
	return a.Pending() || a.Approved() && !a.GetForSession() && a.GetUseTime() == nil
}

// Inbox is an organisation's open approvals, as they were read.
type Inbox struct {
	*recordv1.Inbox
	stored string
}

// Inbox must be read before the approvals that a transaction is to change.
func (s *Store) Inbox(ctx context.Context, org string) (inbox *Inbox, err error) {
	inbox = &Inbox{Inbox: &recordv1.Inbox{}}
	inbox.stored, err = s.db.Read(ctx, database.OrgKey(org, "approval-inbox"), "record", inbox.Inbox)
	return inbox, err
}

// UntilApprovals calls check now, and again whenever the inbox has changed, until it is done or fails.
func (s *Store) UntilApprovals(ctx context.Context, org string, check func(*Inbox) (done bool, err error)) error {
	var last *Inbox
	return s.Until(ctx, org, approvalsChanged, func() (bool, error) {
		inbox, err := s.Inbox(ctx, org)
		if err != nil || last != nil && inbox.stored == last.stored {
			return false, err
		}
		last = inbox
		return check(inbox)
	})
}

// NoApproval is the error for an approval that is not there, or not the caller's to see.
func NoApproval(id string) error {
	return status.Errorf(codes.NotFound, "there is no approval %.80q: list the approvals to see their ids", id)
}

// Approval reads an approval, which is nil if there is none.
func (s *Store) Approval(ctx context.Context, org, id string) (*Approval, error) {
	found, err := s.approvals(ctx, org, []string{id})
	return found[id], err
}

func (s *Store) approvals(ctx context.Context, org string, list []string) (map[string]*Approval, error) {
	values, err := s.db.Fields(ctx, database.OrgKey(org, "approvals"), list...)
	found := map[string]*Approval{}
	for i, data := range values {
		if data != "" {
			r := &recordv1.Approval{}
			if err := record.Unmarshal([]byte(data), r); err != nil {
				return nil, err
			}
			found[list[i]] = &Approval{r.GetApproval(), r}
		}
	}
	return found, err
}

// ApprovalFor returns the id of the newest approval with a digest, if there is one.
func (s *Store) ApprovalFor(ctx context.Context, org, digest string) (string, error) {
	return s.db.Field(ctx, database.OrgKey(org, "approval-digests"), digest)
}

// ListApprovals returns a page of approvals, newest first, and the token of the next.
func (s *Store) ListApprovals(ctx context.Context, org string, query *coppicev1.ListApprovalsRequest, size int, wanted func(*coppicev1.Approval) bool) (page []*coppicev1.Approval, next string, _ error) {
	members, err := timeindex.Before(ctx, s.db, database.OrgKey(org, "approval-order"), query.GetPageToken(), timeindex.MaxScanned)
	if err != nil {
		return nil, "", err
	}
	if len(members) == timeindex.MaxScanned {
		next = members[timeindex.MaxScanned-1]
	}
	// That is what an inbox asks for, again and again, so the rest is not even read.
	if query.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_PENDING {
		inbox, err := s.Inbox(ctx, org)
		if err != nil {
			return nil, "", err
		}
		members = slices.DeleteFunc(members, func(member string) bool { return inbox.index(timeindex.ID(member)) < 0 })
	}
	bytes, last := 0, ""
	for batch := range slices.Chunk(members, approvalBatch) {
		list := make([]string, len(batch))
		for i, member := range batch {
			list[i] = timeindex.ID(member)
		}
		found, err := s.approvals(ctx, org, list)
		if err != nil {
			return nil, "", err
		}
		for i, id := range list {
			if a := found[id]; a != nil && wanted(a.Approval) {
				if bytes += proto.Size(a.Approval); len(page) == size || bytes > timeindex.MaxPageBytes {
					return page, last, nil
				}
				page, last = append(page, a.Approval), batch[i]
			}
		}
	}
	return page, next, nil
}

// OldApprovals lists those from before a time, and those that so many others are newer than.
func (s *Store) OldApprovals(ctx context.Context, org string, before time.Time, newest int) (old []string, _ error) {
	members, err := database.Get(ctx, func() ([]string, error) {
		return s.db.Redis.ZRange(ctx, database.OrgKey(org, "approval-order"), 0, -1).Result()
	})
	for i, member := range members {
		if i < len(members)-newest || member < timeindex.Member(before, "") {
			old = append(old, timeindex.ID(member))
		}
	}
	return old, err
}

// Standing returns an approval for the session that allows some scopes, if each has one.
func (s *Store) Standing(ctx context.Context, org, sessionID string, scopes [][]byte) (id string, _ error) {
	if sessionID == "" || len(scopes) == 0 {
		return "", nil
	}
	values, err := s.db.Fields(ctx, database.OrgKey(org, "approved", sessionID), scopeFields(scopes)...)
	for _, id = range values {
		if id == "" {
			break
		}
	}
	return id, err
}

func scopeFields(scopes [][]byte) (fields []string) {
	for _, scope := range scopes {
		fields = append(fields, hex.EncodeToString(scope))
	}
	return fields
}

func (i *Inbox) index(id string) int {
	return slices.IndexFunc(i.Entries, func(entry *recordv1.InboxEntry) bool { return entry.GetId() == id })
}

func (t *Txn) putInbox(inbox *Inbox) {
	inbox.Serial++
	t.db.Guard(t.db.Key("approval-inbox"), "record", inbox.stored)
	t.db.Do("HSET", t.db.Key("approval-inbox"), "record", t.db.Encode(inbox.Inbox))
	t.db.Do("PUBLISH", t.db.Key("changes"), approvalsChanged)
}

// PutApproval writes an approval, unless any has changed since the inbox was read.
func (t *Txn) PutApproval(inbox *Inbox, a *Approval) {
	entry := &recordv1.InboxEntry{Id: a.GetId(), SessionId: a.GetSessionId(), ExpireTime: a.GetExpireTime(), Pending: a.Pending()}
	switch i := inbox.index(a.GetId()); {
	case i < 0 && a.Open():
		inbox.Entries = append(inbox.Entries, entry)
		t.db.Do("ZADD", t.db.Key("approval-order"), 0, timeindex.Member(a.GetCreateTime().AsTime(), a.GetId()))
		t.db.Do("HSET", t.db.Key("approval-digests"), a.Record.GetDigest(), a.GetId())
	case a.Open():
		inbox.Entries[i] = entry
	case i >= 0:
		inbox.Entries = slices.Delete(inbox.Entries, i, i+1)
	}
	t.db.Do("HSET", t.db.Key("approvals"), a.GetId(), t.db.Encode(a.Record))
	t.putInbox(inbox)
}

// DeleteApproval removes one that is not open, and its digest if that still finds it.
func (t *Txn) DeleteApproval(inbox *Inbox, a *Approval, withDigest bool) {
	t.db.Do("HDEL", t.db.Key("approvals"), a.GetId())
	t.db.Do("ZREM", t.db.Key("approval-order"), timeindex.Member(a.GetCreateTime().AsTime(), a.GetId()))
	if withDigest {
		t.db.Do("HDEL", t.db.Key("approval-digests"), a.Record.GetDigest())
	}
	t.putInbox(inbox)
}

// Stand has an approval's scopes allowed for as long as the session lasts.
func (t *Txn) Stand(a *Approval) {
	for _, field := range scopeFields(a.Record.GetScopes()) {
		t.db.Do("HSET", t.db.Key("approved", a.GetSessionId()), field, a.GetId())
	}
}

// Withdraw undoes that.
func (t *Txn) Withdraw(a *Approval) {
	for _, field := range scopeFields(a.Record.GetScopes()) {
		t.db.Do("HDEL", t.db.Key("approved", a.GetSessionId()), field)
	}
}

// RequireUnchanged makes the commit conflict if a session has changed since it was read.
func (t *Txn) RequireUnchanged(session *Session) {
	t.db.Guard(t.db.Key("session", session.GetId()), "revision", session.revision)
}
