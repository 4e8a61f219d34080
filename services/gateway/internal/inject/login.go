package inject

import (
	"net/http"
	"slices"
	"strings"

	"github.com/coppice/coppice/internal/placeholder"
)

const (
	// minCookie is the shortest value that is held. Shorter ones, like `en` or `true`, are not
	// credentials; scripts read them, and masking them would corrupt pages.
	minCookie = 8
	// maxCookie is twice what browsers keep.
	maxCookie = 8 << 10
)

// login describes the login whose cookies a response may set.
type login struct {
	needs      []string // The ids of the secrets that were used to log in.
	inProgress bool     // The request is the form, or follows its redirects.
}

// prepareLogin replaces cookies' placeholders with their values, and decides whether the response's
// cookies will be held. Once a host has taken part in a login, all its cookies are held, because any of
// them may renew the login.
func (e *Exchange) prepareLogin(filled []field) error {
	state, inProgress, err := e.session.jar.read(e.target.location())
	if err != nil {
		return err
	}
	var needs []string
	if earlier := state.needs(e.target.host); len(filled) > 0 {
		// A login with a one-time code also depends on the password that was sent before it.
		needs = slices.DeleteFunc(slices.Clone(earlier), func(id string) bool { return e.granted([]string{id}) == nil })
	} else if e.granted(earlier) != nil {
		needs = earlier
	}
	for _, f := range filled {
		needs = union(needs, []string{f.grant.id()})
	}
	if needs != nil {
		e.login = &login{needs: needs, inProgress: inProgress || len(filled) > 0}
	}
	for _, c := range state.cookies {
		if err := e.restoreCookie(c); err != nil {
			return err
		}
	}
	return nil
}

// granted returns the secrets' names, or nil if any of them is revoked or expired.
func (e *Exchange) granted(ids []string) []string {
	var names []string
	for _, id := range ids {
		i := slices.IndexFunc(e.state.grants, func(g *grant) bool { return g.id() == id && !g.expired() })
		if i < 0 {
			return nil
		}
		names = append(names, e.state.grants[i].GetName())
	}
	return names
}

func (e *Exchange) restoreCookie(c *cookie) error {
	if !e.target.safe || c.Host != e.target.host || c.Port != e.target.port {
		return nil
	}
	names := e.granted(c.Needs)
	if names == nil {
		return nil
	}
	lines := e.req.Header["Cookie"]
	for i, line := range lines {
		pairs := strings.Split(line, ";")
		at := slices.IndexFunc(pairs, func(pair string) bool { return strings.TrimSpace(pair) == c.pair(c.Placeholder) })
		if at < 0 {
			continue
		}
		if !e.state.live {
			return unavailable()
		}
		pairs[at] = strings.TrimSuffix(strings.TrimRight(pairs[at], " \t"), c.Placeholder) + string(c.Value)
		lines[i] = strings.Join(pairs, ";")
		e.secrets = union(e.secrets, names)
		// Hold any cookie that renews this one too, and tie it to the same secrets.
		if e.login == nil {
			e.login = &login{}
		}
		e.login.needs = union(e.login.needs, c.Needs)
		break
	}
	return nil
}

// holdCookies stores a response's cookies, and replaces their values with placeholders.
func (e *Exchange) holdCookies(resp *http.Response) error {
	var held []*cookie
	lines := resp.Header["Set-Cookie"]
	for i, line := range lines {
		pair, _, _ := strings.Cut(line, ";")
		attributes := line[len(pair):]
		// This is as lenient as browsers are. net/http would overlook a value in JSON.
		name, value, named := strings.Cut(pair, "=")
		if !named {
			name, value = "", name
		}
		name, value = strings.TrimSpace(name), strings.TrimSpace(value)
		if len(value) < minCookie || isCSRFCookie(name) {
			continue
		}
		if len(pair) > maxCookie || len(held) == maxCookies {
			return refuse(http.StatusBadGateway, "cookies-too-large",
				"%s set more than %d cookies, or one above %d bytes, so they can't be held", e.target.host, maxCookies, maxCookie)
		}
		c := &cookie{Host: e.target.host, Port: e.target.port, Name: name, Value: []byte(value), Needs: e.login.needs}
		if e.req.URL.Scheme != "https" {
			c.Port = "" // An attacker on the network may have set it, so it is never sent back.
		}
		scope, _ := http.ParseSetCookie("a=b" + attributes) // Only a bad pair is an error.
		c.Placeholder = placeholder.For(e.session.subject.GetLineageId(),
			strings.Join([]string{"cookie", c.Host, c.Port, name, scope.Domain, scope.Path}, ";"))
		lines[i] = c.pair(c.Placeholder) + attributes
		held = append(held, c)
	}

	hosts, next := []string{e.target.host}, ""
	if to, err := e.req.URL.Parse(resp.Header.Get("Location")); err == nil && e.login.inProgress &&
		resp.StatusCode/100 == 3 && resp.Header.Get("Location") != "" && len(to.Hostname()) <= maxHostName {
		t := targetOf(&http.Request{URL: to})
		hosts, next = append(hosts, t.host), t.location()
	}
	err := e.session.jar.store(held, hosts, e.login.needs, next)
	if err == nil && resp.StatusCode < http.StatusBadRequest {
		e.session.jar.finishRedirect(e.target.location())
	}
	return err
}

// isCSRFCookie recognises the cookies that pages must read and send back in a header or a field. They
// grant no access by themselves.
func isCSRFCookie(name string) bool {
	name = strings.ToLower(name)
	return strings.Contains(name, "csrf") || strings.Contains(name, "xsrf")
}
