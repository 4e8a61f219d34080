package auth

import (
	"path"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// rule says who may call a method. It has a bit for each allowed role, and the flags below.
type rule uint32

// Each set of roles includes the roles that have more rights.
const (
	admins     rule = 1 << coppicev1.Role_ROLE_ADMIN
	approvers       = admins | 1<<coppicev1.Role_ROLE_APPROVER
	developers      = admins | 1<<coppicev1.Role_ROLE_DEVELOPER
	viewers         = approvers | developers | 1<<coppicev1.Role_ROLE_VIEWER
	platform   rule = 1 << coppicev1.Role_ROLE_PLATFORM

	operators       = admins | operatorOrganisation
	operatorViewers = viewers | operatorOrganisation | wholeOrganisation
)

const (
	// tokens also allows session tokens that have one of the roles.
	tokens rule = 1 << (16 + iota)
	// wholeOrganisation refuses keys that are limited to a project.
	wholeOrganisation
	// operatorOrganisation refuses the keys of every other organisation.
	operatorOrganisation
	// loginCodes allows login codes and nothing else.
	loginCodes
	// noRateLimit is for methods that continue a stream or correct a mistake.
	noRateLimit
	// longRunning is for unary methods that can block for a long time.
	longRunning
)

// IsLongRunning reports whether a unary method must run in WhileKeyIsValid, as streams do.
func IsLongRunning(method string) bool { return access[method]&longRunning != 0 }

// CheckMethod refuses a method that the key may not call. It does not look at the request, so
// a refusal reveals nothing about the resource that the request names.
func (p *Principal) CheckMethod(method string) error {
	r := access[method]
	refuse := func(reason string) error {
		return status.Errorf(codes.PermissionDenied, "this key may not call %s: %s", path.Base(method), reason)
	}
	switch {
	case p.Record.GetCode() && r&loginCodes != 0:
		return nil
	case p.Record.GetCode() || r&loginCodes != 0:
		return refuse("a login code is for RedeemLogin only, and RedeemLogin accepts only login codes")
	case p.GetRole() == coppicev1.Role_ROLE_PLATFORM && r&platform != 0 && !p.Delegated:
		return nil
	case r&operatorOrganisation != 0 && p.GetOrganisation() != OperatorOrganisation:
		return refuse("that needs a key of the operator's organisation, " + OperatorOrganisation)
	case r&viewers&(1<<p.GetRole()) == 0:
		return refuse("its role is " + enum.Name(p.GetRole()) + ", and that takes " + r.lowestRole())
	case r&tokens == 0 && (p.GetSessionId() != "" || p.Delegated):
		return refuse("it is a token for work in one session")
	case r&wholeOrganisation != 0 && p.GetProject() != "":
		return refuse("it is limited to the project " + p.GetProject())
	}
	return nil
}

func (r rule) lowestRole() string {
	for role := coppicev1.Role_ROLE_VIEWER; role <= coppicev1.Role_ROLE_ADMIN; role++ {
		if r&(1<<role) != 0 {
			return "the role " + enum.Name(role)
		}
	}
	return "a role that nobody has"
}
