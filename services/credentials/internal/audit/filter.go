package audit

import (
	"slices"
	"strings"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// sees reports whether a record is one for a caller of its organisation to read.
func sees(caller *coppicev1.Caller, r *coppicev1.AuditRecord) bool {
	return (!r.GetAdministrative() || caller.GetRole() == coppicev1.Role_ROLE_ADMIN) &&
		matches(caller.GetProject(), r.GetProject()) && matches(caller.GetSessionId(), r.GetSessionId())
}

func passes(r *coppicev1.AuditRecord, filter *coppicev1.ListAuditRecordsRequest) bool {
	by, at := r.GetCaller(), r.GetTime().AsTime()
	return matches(filter.GetSession(), r.GetSessionId()) &&
		matches(filter.GetProject(), r.GetProject()) &&
		matches(filter.GetKey(), by.GetKeyId(), by.GetKeyName(), by.GetParentKeyId()) &&
		matches(filter.GetUser(), by.GetUser()) &&
		matches(filter.GetSecret(), r.GetSecrets()...) &&
		matches(filter.GetApprovalId(), r.GetApprovalId()) &&
		matches(filter.GetVerdict(), r.GetDecision().GetVerdict()) &&
		matches(filter.GetOutcome(), r.GetOutcome()) &&
		matches(filter.GetAdministrative(), r.GetAdministrative()) &&
		matches(filter.GetAction(), r.GetAction()) &&
		(len(filter.GetActions()) == 0 || slices.Contains(filter.GetActions(), r.GetAction())) &&
		(filter.GetHost() == "" || covers(filter.GetHost(), r.GetHost())) &&
		!at.Before(filter.GetStartTime().AsTime()) && (filter.GetEndTime() == nil || at.Before(filter.GetEndTime().AsTime()))
}

// matches reports whether nothing is wanted, or one of the values is.
func matches[T comparable](wanted T, values ...T) bool {
	var none T
	return wanted == none || slices.Contains(values, wanted)
}

// covers matches a host by its name, or by *.DOMAIN.
func covers(pattern, host string) bool {
	pattern, host = strings.ToLower(pattern), strings.ToLower(host)
	return host == pattern || strings.HasPrefix(pattern, "*.") && strings.HasSuffix(host, pattern[1:])
}
