package apikey

import coppicev1 "github.com/coppice/coppice/proto/coppice/v1"

// CanModifySession reports whether a caller may change a session that belongs to user, which is
// empty if the session has no owner. Other callers can at most read it.
func CanModifySession(c *coppicev1.Caller, user string) bool {
	switch c.GetRole() {
	case coppicev1.Role_ROLE_ADMIN, coppicev1.Role_ROLE_PLATFORM:
		return true
	case coppicev1.Role_ROLE_DEVELOPER:
		return c.GetUser() == "" || user == "" || user == c.GetUser()
	default:
		return false
	}
}
