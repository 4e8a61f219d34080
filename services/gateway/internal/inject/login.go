package inject

import (
	"net/http"
	"slices"
	"strings"

	"github.com/coppice/coppice/internal/placeholder"
)

const (
	// minCookie is the shortest value that is held. Shorter ones, like `en` or `true`,
	// prove nothing, scripts read them, and masking them would ruin pages.
	minCookie = 8
	// maxCookie is twice what browsers keep.
	maxCookie = 8 << 10
)

// login is why the cookies of a response are held.
type login struct {
	needs    []string // The ids of the secrets that it came of.
	underway bool     // The request is the form, or follows its redirects.
}

// prepareLogin puts held cookies back, and decides whether new ones will be held.
// Once a host has taken part in a login, all are: any of them may renew it.
func (e *Exchange) prepareLogin(filled []field) error {
	state, underway, err := e.session.jar.read(e.target.place())
	if err != nil {
		return err
	}
	var needs []string
	if earlier := state.needs(e.target.host); len(filled) > 0 {
		// A one-time code adds to the password before it.
		needs = slices.DeleteFunc(slices.Clone(earlier), func(id string) bool { return e.granted([]string{id}) == nil })
	} else if e.granted(earlier) != nil {
		needs = earlier
	}
	for _, f := range filled {
		needs = union(needs, []string{f.grant.id()})
	}
	if needs != nil {
		e.login = &login{needs: needs, underway: underway || len(filled) > 0}
	}
	for _, c := range state.cookies {
		if err := e.putBack(c); err != nil {
			return err
		}
	}
	return nil
}

// granted returns the names of the secrets, if all of them are still good.
func (e *Exchange) granted(ids []string) []string {
	var names []string
	for _, id := range ids {
		i := slices.IndexFunc(e.view.grants, func(g *grant) bool { return g.id() == id && !g.expired() })
		if i < 0 {
			return nil
		}
		names = append(names, e.view.grants[i].GetName())
	}
	return names
}

func (e *Exchange) putBack(c *cookie) error {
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
		if !e.view.live {
			return away()
		}
		pairs[at] = strings.TrimSuffix(strings.TrimRight(pairs[at], " \t"), c.Placeholder) + string(c.Value)
		lines[i] = strings.Join(pairs, ";")
		e.secrets = union(e.secrets, names)
		// What the cookie is renewed with stays outside too, and on the same terms.
		if e.login == nil {
			e.login = &login{}
		}
		e.login.needs = union(e.login.needs, c.Needs)
		break
	}
	return nil
}

// holdCookies keeps the cookies of a response, and leaves placeholders for them.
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
		if len(value) < minCookie || againstForgery(name) {
			continue
		}
		if len(pair) > maxCookie || len(held) == maxCookies {
			return refuse(http.StatusBadGateway, "cookies-too-large",
				"%s set more than %d cookies, or one above %d bytes, so they can't be held", e.target.host, maxCookies, maxCookie)
		}
		c := &cookie{Host: e.target.host, Port: e.target.port, Name: name, Value: []byte(value), Needs: e.login.needs}
		if e.req.URL.Scheme != "https" {
			c.Port = "" // Whoever is on the path may have set it, so it never goes back.
		}
		reach, _ := http.ParseSetCookie("a=b" + attributes) // Only a bad pair is an error.
		c.Placeholder = placeholder.For(e.session.subject.GetLineageId(),
			strings.Join([]string{"cookie", c.Host, c.Port, name, reach.Domain, reach.Path}, ";"))
		lines[i] = c.pair(c.Placeholder) + attributes
		held = append(held, c)
	}

	hosts, next := []string{e.target.host}, ""
	if to, err := e.req.URL.Parse(resp.Header.Get("Location")); err == nil && e.login.underway &&
		resp.StatusCode/100 == 3 && resp.Header.Get("Location") != "" && len(to.Hostname()) <= maxHostName {
		t := targetOf(&http.Request{URL: to})
		hosts, next = append(hosts, t.host), t.place()
	}
	err := e.session.jar.keep(held, hosts, e.login.needs, next)
	if err == nil && resp.StatusCode < http.StatusBadRequest {
		e.session.jar.arrive(e.target.place())
	}
	return err
}

// againstForgery tells the cookies that pages must read and send back in a header or
// a field. They open nothing by themselves.
func againstForgery(name string) bool {
	name = strings.ToLower(name)
	return strings.Contains(name, "csrf") || strings.Contains(name, "xsrf")
}
