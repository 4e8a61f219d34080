package approvalstore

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
	// approvalsChanged is the subject of change notices about approvals. No session has this id.
	approvalsChanged = "approvals"
	approvalBatch    = 32
)

// Approval is an approval's record.
type Approval struct {
	*coppicev1.Approval
	Record *recordv1.Approval
}

// Pending reports whether it is waiting for a person's answer.
func (a *Approval) Pending() bool {
	return a.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_PENDING
}

// Approved reports whether a person has allowed it.
func (a *Approval) Approved() bool {
	return a.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_APPROVED
}

// Open reports whether it may still let its request through: it is pending, or approved for one
// use and unused.
func (a *Approval) Open() bool {
	return a.Pending() || a.Approved() && !a.GetForSession() && a.GetUseTime() == nil
}

// Inbox lists an organisation's open approvals, as they were when it was read.
type Inbox struct {
	*recordv1.Inbox
	stored string
}

// Inbox reads the inbox. Read it before the approvals that a transaction will change, because it
// is what guards them.
func (s Store) Inbox(ctx context.Context, org string) (inbox *Inbox, err error) {
	inbox = &Inbox{Inbox: &recordv1.Inbox{}}
	inbox.stored, err = s.Database().Read(ctx, database.OrgKey(org, "approval-inbox"), "record", inbox.Inbox)
	return inbox, err
}

// UntilApprovals calls check now, and again whenever the inbox has changed, until it is done or fails.
func (s Store) UntilApprovals(ctx context.Context, org string, check func(*Inbox) (done bool, err error)) error {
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

// NotFound is the error for an approval that does not exist, or that the caller may not see.
func NotFound(id string) error {
	return status.Errorf(codes.NotFound, "there is no approval %.80q: list the approvals to see their ids", id)
}

// Approval reads an approval, which is nil if there is none.
func (s Store) Approval(ctx context.Context, org, id string) (*Approval, error) {
	found, err := s.approvals(ctx, org, []string{id})
	return found[id], err
}

func (s Store) approvals(ctx context.Context, org string, list []string) (map[string]*Approval, error) {
	values, err := s.Database().Fields(ctx, database.OrgKey(org, "approvals"), list...)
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
func (s Store) ApprovalFor(ctx context.Context, org, digest string) (string, error) {
	return s.Database().Field(ctx, database.OrgKey(org, "approval-digests"), digest)
}

// ListApprovals returns a page of approvals, newest first, and the token of the next.
func (s Store) ListApprovals(ctx context.Context, org string, query *coppicev1.ListApprovalsRequest, size int, wanted func(*coppicev1.Approval) bool) (page []*coppicev1.Approval, next string, _ error) {
	members, err := timeindex.Before(ctx, s.Database(), database.OrgKey(org, "approval-order"), query.GetPageToken(), timeindex.MaxScanned)
	if err != nil {
		return nil, "", err
	}
	if len(members) == timeindex.MaxScanned {
		next = members[timeindex.MaxScanned-1]
	}
	// Clients poll for pending approvals, so the other records are not even read.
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

// OldApprovals lists the approvals that were created before a time, or that are not among the
// newest.
func (s Store) OldApprovals(ctx context.Context, org string, before time.Time, newest int) (old []string, _ error) {
	members, err := database.Get(ctx, func() ([]string, error) {
		return s.Database().Redis.ZRange(ctx, database.OrgKey(org, "approval-order"), 0, -1).Result()
	})
	for i, member := range members {
		if i < len(members)-newest || member < timeindex.Member(before, "") {
			old = append(old, timeindex.ID(member))
		}
	}
	return old, err
}

// SessionApproval returns the id of an approval for the whole session, if such approvals cover all
// the scopes.
func (s Store) SessionApproval(ctx context.Context, org, sessionID string, scopes [][]byte) (id string, _ error) {
	if sessionID == "" || len(scopes) == 0 {
		return "", nil
	}
	values, err := s.Database().Fields(ctx, database.OrgKey(org, "approved", sessionID), scopeFields(scopes)...)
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

func (t Txn) putInbox(inbox *Inbox) {
	inbox.Serial++
	t.Database().Guard(t.Database().Key("approval-inbox"), "record", inbox.stored)
	t.Database().Do("HSET", t.Database().Key("approval-inbox"), "record", t.Database().Encode(inbox.Inbox))
	t.Database().Do("PUBLISH", t.Database().Key("changes"), approvalsChanged)
}

// PutApproval writes an approval. The commit conflicts if any approval has changed since the inbox
// was read.
func (t Txn) PutApproval(inbox *Inbox, a *Approval) {
	entry := &recordv1.InboxEntry{Id: a.GetId(), SessionId: a.GetSessionId(), ExpireTime: a.GetExpireTime(), Pending: a.Pending()}
	switch i := inbox.index(a.GetId()); {
	case i < 0 && a.Open():
		inbox.Entries = append(inbox.Entries, entry)
		t.Database().Do("ZADD", t.Database().Key("approval-order"), 0, timeindex.Member(a.GetCreateTime().AsTime(), a.GetId()))
		t.Database().Do("HSET", t.Database().Key("approval-digests"), a.Record.GetDigest(), a.GetId())
	case a.Open():
		inbox.Entries[i] = entry
	case i >= 0:
		inbox.Entries = slices.Delete(inbox.Entries, i, i+1)
	}
	t.Database().Do("HSET", t.Database().Key("approvals"), a.GetId(), t.Database().Encode(a.Record))
	t.putInbox(inbox)
}

// DeleteApproval removes an approval that is not open. Set withDigest if ApprovalFor still returns
// it.
func (t Txn) DeleteApproval(inbox *Inbox, a *Approval, withDigest bool) {
	t.Database().Do("HDEL", t.Database().Key("approvals"), a.GetId())
	t.Database().Do("ZREM", t.Database().Key("approval-order"), timeindex.Member(a.GetCreateTime().AsTime(), a.GetId()))
	if withDigest {
		t.Database().Do("HDEL", t.Database().Key("approval-digests"), a.Record.GetDigest())
	}
	t.putInbox(inbox)
}

// ApproveForSession allows an approval's scopes for the rest of its session's life.
func (t Txn) ApproveForSession(a *Approval) {
	for _, field := range scopeFields(a.Record.GetScopes()) {
		t.Database().Do("HSET", t.Database().Key("approved", a.GetSessionId()), field, a.GetId())
	}
}

// RevokeForSession undoes ApproveForSession.
func (t Txn) RevokeForSession(a *Approval) {
	for _, field := range scopeFields(a.Record.GetScopes()) {
		t.Database().Do("HDEL", t.Database().Key("approved", a.GetSessionId()), field)
	}
}
