package auditlog

import (
	"slices"
	"strings"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// visibleTo reports whether a caller may read a record of its own organisation.
func visibleTo(caller *coppicev1.Caller, r *coppicev1.AuditRecord) bool {
	return (!r.GetAdministrative() || caller.GetRole() == coppicev1.Role_ROLE_ADMIN) &&
		matches(caller.GetProject(), r.GetProject()) && matches(caller.GetSessionId(), r.GetSessionId())
}

func matchesFilter(r *coppicev1.AuditRecord, filter *coppicev1.ListAuditRecordsRequest) bool {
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
		(filter.GetHost() == "" || hostMatches(filter.GetHost(), r.GetHost())) &&
		!at.Before(filter.GetStartTime().AsTime()) && (filter.GetEndTime() == nil || at.Before(filter.GetEndTime().AsTime()))
}

// matches reports whether the filter is unset or equals one of the values.
func matches[T comparable](wanted T, values ...T) bool {
	var none T
	return wanted == none || slices.Contains(values, wanted)
}

// hostMatches reports whether host equals pattern, which may also have the form *.DOMAIN.
func hostMatches(pattern, host string) bool {
	pattern, host = strings.ToLower(pattern), strings.ToLower(host)
	return host == pattern || strings.HasPrefix(pattern, "*.") && strings.HasSuffix(host, pattern[1:])
}
