package inject

import (
	"cmp"
	"encoding/base64"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpguts"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/inject/scrub"
)

// inject replaces a placeholder in the request's query or headers. Here and in forms, only the first
// occurrence is replaced, so that a request grows by no more than its secrets.
func (e *Exchange) inject(g *grant, b *coppicev1.Binding) error {
	switch b.GetPosition().(type) {
	case *coppicev1.Binding_QueryParameter:
		query, _, err := e.putInPairs(e.req.URL.RawQuery, field{b.GetQueryParameter(), g})
		e.req.URL.RawQuery = query
		return err
	case *coppicev1.Binding_BasicAuth:
		return e.putInBasic(g)
	}
	name := cmp.Or(b.GetHeader(), "Authorization")
	if strings.EqualFold(name, "Authorization") {
		// Basic credentials are within that header too, only encoded.
		if err := e.putInBasic(g); err != nil {
			return err
		}
	}
	return e.putInHeader(g, name)
}

func (e *Exchange) putInHeader(g *grant, name string) error {
	before, after, found := strings.Cut(e.req.Header.Get(name), g.placeholder)
	if !found {
		return nil
	}
	value, err := e.use(g)
	if err != nil {
		return err
	}
	if !httpguts.ValidHeaderFieldValue(value) {
		return unfit(g, "has a line break or control character, which a header can't carry")
	}
	e.req.Header.Values(name)[0] = before + value + after
	return nil
}

func (e *Exchange) putInBasic(g *grant) error {
	user, password, _ := e.req.BasicAuth()
	if user != g.placeholder && password != g.placeholder {
		return nil
	}
	value, err := e.use(g)
	if err != nil {
		return err
	}
	switch {
	case password == g.placeholder:
		password = value
	case strings.Contains(value, ":"):
		return unfit(g, "has a colon, which a user name can't")
	default:
		user = value
	}
	e.req.SetBasicAuth(user, password)
	e.initialNeedles = append(e.initialNeedles, scrub.NewNeedle(base64.RawStdEncoding.EncodeToString([]byte(user+":"+password))))
	return nil
}

// field is the name under which a query or a form takes a secret.
type field struct {
	name  string
	grant *grant
}

// putInPairs fills a field of a query or URL-encoded form, and leaves every other
// byte as it was.
func (e *Exchange) putInPairs(pairs string, f field) (string, bool, error) {
	at := 0
	for pair := range strings.SplitSeq(pairs, "&") {
		name, text, _ := strings.Cut(pair, "=")
		if unescapesTo(name, f.name) && unescapesTo(text, f.grant.placeholder) {
			value, err := e.use(f.grant)
			if err != nil {
				return pairs, false, err
			}
			// Every server reads %20 as a space, but not every one a plus.
			escaped := strings.ReplaceAll(url.QueryEscape(value), "+", "%20")
			return pairs[:at] + name + "=" + escaped + pairs[at+len(pair):], true, nil
		}
		at += len(pair) + 1
	}
	return pairs, false, nil
}

func unescapesTo(escaped, want string) bool {
	text, err := url.QueryUnescape(escaped)
	return err == nil && text == want
}
