package inject

import (
	"fmt"
	"net/http"
	"time"
)

// Refusal explains to the agent why a request was not sent or its response was withheld.
type Refusal struct {
	Status       int
	Rule, Reason string
	// Ceiling says that the rule is in the organisation's policy.
	Ceiling bool
}

func (r *Refusal) Error() string { return r.Reason }

func refuse(status int, rule, format string, args ...any) *Refusal {
	return &Refusal{Status: status, Rule: rule, Reason: fmt.Sprintf(format, args...)}
}

func unavailable() *Refusal {
	return refuse(http.StatusServiceUnavailable, "credentials-unavailable",
		"the credentials service or the scheduler does not answer, so this session's secrets can't be used; try again shortly")
}

func unfit(g *grant, why string) *Refusal {
	return refuse(http.StatusForbidden, "secret-unfit", "the value of the secret %s %s; its owner must set it again", g.GetName(), why)
}

func expired(g *grant) *Refusal {
	return refuse(http.StatusForbidden, "secret-expired", "the secret %s expired at %s; its owner must set it again",
		g.GetName(), g.GetExpireTime().AsTime().Format(time.RFC3339))
}

func revoked(g *grant) *Refusal {
	return refuse(http.StatusForbidden, "secret-revoked", "the secret %s was revoked", g.GetName())
}
