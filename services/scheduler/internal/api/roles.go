package api

import (
	"path"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// rule is who may call a method: a bit for each role, and the conditions below.
type rule uint32

const (
	admins     rule = 1 << coppicev1.Role_ROLE_ADMIN
	approvers       = admins | 1<<coppicev1.Role_ROLE_APPROVER
	developers      = admins | 1<<coppicev1.Role_ROLE_DEVELOPER
	viewers         = approvers | developers | 1<<coppicev1.Role_ROLE_VIEWER
	platform   rule = 1 << coppicev1.Role_ROLE_PLATFORM

	operators     = admins | firstOrganisation
	operatorsTeam = viewers | firstOrganisation | wholeOrganisation
)

const (
	// tokens lets in a session's tokens too, if they have the role.
	tokens rule = 1 << (16 + iota)
	// wholeOrganisation keeps out the keys that are limited to a project.
	wholeOrganisation
	// firstOrganisation keeps out all others.
	firstOrganisation
	// loginCodes is for them alone.
	loginCodes
	// unpaced methods carry a stream on or mend a mistake, and so pass the rate limit.
	unpaced
	// lingering methods are unary, but can wait for long. They end with their key, as streams do.
	lingering
)

// may refuses a method by the key alone, so the refusal tells nothing of what was asked for.
func (c *credential) may(method string) error {
	r, who := access[method], c.caller
	refuse := func(why string) error {
		return status.Errorf(codes.PermissionDenied, "this key may not call %s: %s", path.Base(method), why)
	}
	switch {
	case c.record.GetCode() && r&loginCodes != 0:
		return nil
	case c.record.GetCode() || r&loginCodes != 0:
		return refuse("a login's code is for RedeemLogin, and that for nothing else")
	case who.GetRole() == coppicev1.Role_ROLE_PLATFORM && r&platform != 0 && !c.lent:
		return nil
	case r&firstOrganisation != 0 && who.GetOrganisation() != FirstOrganisation:
		return refuse("that is the operator's, whose organisation is " + FirstOrganisation)
	case r&viewers&(1<<who.GetRole()) == 0:
		return refuse("its role is " + enum.Name(who.GetRole()) + ", and that takes " + r.leastRole())
	case r&tokens == 0 && (who.GetSessionId() != "" || c.lent):
		return refuse("it is a token for work in one session")
	case r&wholeOrganisation != 0 && who.GetProject() != "":
		return refuse("it is limited to the project " + who.GetProject())
	}
	return nil
}

func (r rule) leastRole() string {
	for role := coppicev1.Role_ROLE_VIEWER; role <= coppicev1.Role_ROLE_ADMIN; role++ {
		if r&(1<<role) != 0 {
			return "the role " + enum.Name(role)
		}
	}
	return "a role that nobody has"
}
