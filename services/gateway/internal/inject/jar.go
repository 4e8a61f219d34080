package inject

import (
	"net/url"
	"reflect"
	"slices"
	"strings"
	"sync"
)

// Beyond these limits the oldest entries are dropped, so that the index fits in one note.
const (
	maxCookies    = 96
	maxLoginHosts = 16
	maxRedirects  = 16
	maxHostName   = 255
)

// jar holds a session's login cookies, in one note for the index and one for each cookie. A session writes
// only its own notes, so forks never conflict. A fork starts from the index of its nearest ancestor that
// has one, and reads that ancestor's cookies until it replaces them.
type jar struct {
	notes     notes
	watchlist *watchlist

	mu        sync.Mutex
	state     *jarState // Nil until loaded. Replaced, never changed.
	redirects []string  // The hosts and paths to which logins have sent the browser.
}

type jarState struct {
	hosts   []loginHost
	cookies []*cookie
}

// index is the note `logins/SESSION`.
type index struct {
	Hosts   []loginHost `json:"hosts"`
	Cookies []string    `json:"cookies"` // The keys of their notes.
}

// loginHost is a host whose cookies are held, for as long as some secrets are granted.
type loginHost struct {
	Host  string   `json:"host"`
	Needs []string `json:"needs"`
}

// cookie is the note `cookie/SESSION/PLACEHOLDER`. Its placeholder outlasts renewals.
type cookie struct {
	Placeholder string   `json:"placeholder"`
	Host        string   `json:"host"`
	Port        string   `json:"port"`
	Name        string   `json:"name"`
	Value       []byte   `json:"value"`
	Needs       []string `json:"needs"`
	key         string
}

func (c *cookie) pair(value string) string {
	if c.Name == "" {
		return value
	}
	return c.Name + "=" + value
}

func (s *jarState) needs(host string) []string {
	for _, h := range s.hosts {
		if h.Host == host {
			return h.Needs
		}
	}
	return nil
}

func (s *jarState) index() index {
	x := index{Hosts: s.hosts}
	for _, c := range s.cookies {
		x.Cookies = append(x.Cookies, c.key)
	}
	return x
}

// read returns the jar's content, and whether a login has just redirected to the location.
func (j *jar) read(location string) (state *jarState, redirected bool, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.state == nil {
		err = j.load()
	}
	return j.state, slices.Contains(j.redirects, location), err
}

// finishRedirect forgets a redirect once its location has responded. Until then the browser may retry it.
func (j *jar) finishRedirect(location string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if i := slices.Index(j.redirects, location); i >= 0 {
		j.redirects = slices.Delete(j.redirects, i, i+1)
	}
}

func (j *jar) load() error {
	var x index
	for _, session := range slices.Concat([]string{j.notes.subject.GetSessionId()}, j.notes.subject.GetAncestors()) {
		found, err := j.notes.get("logins/"+session, &x)
		if err != nil {
			return err
		}
		if found {
			break
		}
	}
	state := &jarState{hosts: x.Hosts}
	for _, key := range x.Cookies {
		c := &cookie{key: key}
		found, err := j.notes.get(key, c)
		if err != nil {
			return err
		}
		if found {
			state.cookies = append(state.cookies, c)
			j.watch(c)
		}
	}
	j.state = state
	return nil
}

// store saves cookies and the hosts of their login. It must succeed before the guest gets the response.
func (j *jar) store(cookies []*cookie, hosts, needs []string, redirect string) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	session := j.notes.subject.GetSessionId()
	next := &jarState{hosts: slices.Clone(j.state.hosts), cookies: slices.Clone(j.state.cookies)}
	for _, host := range hosts {
		if !slices.Equal(next.needs(host), needs) {
			others := slices.DeleteFunc(next.hosts, func(h loginHost) bool { return h.Host == host })
			next.hosts = newest(append(others, loginHost{host, needs}), maxLoginHosts)
		}
	}
	for _, c := range cookies {
		c.key = "cookie/" + session + "/" + c.Placeholder
		i := slices.IndexFunc(next.cookies, func(old *cookie) bool { return old.Placeholder == c.Placeholder })
		if i >= 0 && reflect.DeepEqual(next.cookies[i], c) {
			continue
		}
		if err := j.notes.put(c.key, c); err != nil {
			return err
		}
		if i >= 0 {
			next.cookies[i] = c
		} else {
			next.cookies = append(next.cookies, c)
		}
	}
	dropped := next.cookies[:max(0, len(next.cookies)-maxCookies)]
	next.cookies = next.cookies[len(dropped):]
	if x := next.index(); !reflect.DeepEqual(x, j.state.index()) {
		if err := j.notes.put("logins/"+session, x); err != nil {
			return err
		}
	}
	for _, c := range dropped {
		j.watchlist.forget(c.Placeholder)
	}
	for _, c := range cookies {
		j.watch(c)
	}
	if j.state = next; redirect != "" {
		j.redirects = newest(append(j.redirects, redirect), maxRedirects)
	}
	return nil
}

// watch adds a cookie to the watchlist without its quotes and escapes. The scrubber finds the escaped
// forms too.
func (j *jar) watch(c *cookie) {
	value := string(c.Value)
	if bare, err := url.PathUnescape(strings.Trim(value, `"`)); err == nil && len(bare) >= minCookie {
		value = bare
	}
	j.watchlist.add(c.Placeholder, value, c.Host)
}
