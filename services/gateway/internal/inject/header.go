package inject

import (
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// RulesFor returns the header rules that name a host.
func RulesFor(host string, rules []*coppicev1.HeaderRule) []*coppicev1.HeaderRule {
	return slices.DeleteFunc(slices.Clone(rules), func(rule *coppicev1.HeaderRule) bool { return !hostMatches(rule.GetHost(), host) })
}

// setHeader applies one of the session's header rules, if it matches this request.
func (e *Exchange) setHeader(rule *coppicev1.HeaderRule) error {
	if !hostMatches(rule.GetHost(), e.target.host) {
		return nil
	}
	// The host may know the secret from before, whether or not this request carries it.
	for _, g := range e.state.grants {
		if g.GetUnbound() && slices.ContainsFunc(rule.GetValue(), func(part *coppicev1.HeaderPart) bool { return part.GetSecret() == g.GetName() }) {
			e.session.watchlist.add("header/"+g.GetName(), g.value, rule.GetHost())
		}
	}
	if !e.target.safe {
		return nil
	}
	var value strings.Builder
	for _, part := range rule.GetValue() {
		text := part.GetText()
		if name := part.GetSecret(); name != "" {
			var err error
			if text, err = e.secretFor(rule, name); err != nil {
				return err
			}
		}
		value.WriteString(text)
	}
	e.req.Header.Set(rule.GetName(), value.String())
	return nil
}

func (e *Exchange) secretFor(rule *coppicev1.HeaderRule, name string) (string, error) {
	i := slices.IndexFunc(e.state.grants, func(g *grant) bool { return g.GetName() == name })
	if i < 0 {
		return "", refuse(http.StatusForbidden, "secret-revoked", "the secret %s, which the header %s is set with, was revoked", name, rule.GetName())
	}
	g := e.state.grants[i]
	if !g.GetUnbound() {
		// Use the placeholder, so that the secret's bindings apply as if the guest had sent the header.
		return g.placeholder, nil
	}
	value, err := e.use(g)
	if err != nil {
		return "", err
	}
	if !httpguts.ValidHeaderFieldValue(value) {
		return "", unfit(g, "has a line break or control character, which a header can't carry")
	}
	return value, nil
}
