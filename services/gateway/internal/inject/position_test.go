package inject

import (
	"bytes"
	"flag"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/pquerna/otp/totp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/coppice/coppice/internal/placeholder"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const urlEncoded = "application/x-www-form-urlencoded"

var (
	inBearer = &coppicev1.Binding{Host: "api.test"}
	inHeader = &coppicev1.Binding{Host: "api.test", Position: &coppicev1.Binding_Header{Header: "x-key"}}
	inBasic  = &coppicev1.Binding{Host: "api.test", Position: &coppicev1.Binding_BasicAuth{BasicAuth: true}}
	inQuery  = &coppicev1.Binding{Host: "api.test", Position: &coppicev1.Binding_QueryParameter{QueryParameter: "key"}}
	inForm   = &coppicev1.Binding{Host: "api.test", Position: &coppicev1.Binding_FormField{FormField: "user[password]"}}
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	os.Exit(m.Run())
}

func bearer(url string) *http.Request {
	return request("GET", url, "", "Authorization", "Bearer "+token)
}

func form(body string) *http.Request {
	return request("POST", "https://api.test/login", body, "Content-Type", urlEncoded)
}

func multipartForm() (body, kind string) {
	var out bytes.Buffer
	w := multipart.NewWriter(&out)
	_ = w.WriteField("comment", token)
	file, _ := w.CreateFormFile("user[password]", "file")
	_, _ = io.WriteString(file, token)
	_ = w.WriteField("user[password]", token)
	_ = w.Close()
	return out.String(), w.FormDataContentType()
}

func TestOnlyTheBoundPositionIsFilled(t *testing.T) {
	for position, binding := range map[string]*coppicev1.Binding{"bearer": inBearer, "header": inHeader, "query": inQuery, "form": inForm, "none": inBasic} {
		req := request("POST", "https://api.test/"+token+"?other="+token+"&key="+token, "comment="+token+"&user%5Bpassword%5D="+token,
			"Content-Type", urlEncoded, "Authorization", token, "X-Key", token, "X-Other", token)
		granted(t, secret(value, binding)).prepared(req)
		for at, got := range map[string]string{
			"bearer": req.Header.Get("Authorization"), "header": req.Header.Get("X-Key"), "other header": req.Header.Get("X-Other"),
			"query": req.URL.Query().Get("key"), "other parameter": req.URL.Query().Get("other"), "path": req.URL.Path[1:],
			"form": req.PostFormValue("user[password]"), "other field": req.PostFormValue("comment"),
		} {
			assert.Equal(t, map[bool]string{true: value, false: token}[at == position], got, "bound to %s, at %s", position, at)
		}
	}
}

func TestBasicAuthentication(t *testing.T) {
	for _, binding := range []*coppicev1.Binding{inBasic, inBearer} {
		r := granted(t, secret(value, binding))
		for _, c := range [][4]string{{"git", token, "git", value}, {token, "", value, ""}, {"git", "x" + token, "git", "x" + token}} {
			req := request("GET", "https://api.test/", "")
			req.SetBasicAuth(c[0], c[1])
			user, password, _ := r.prepared(req).BasicAuth()
			assert.Equal(t, c[2:], []string{user, password})
		}
	}
}

func TestOnlyTheBoundTargetGetsIt(t *testing.T) {
	r := granted(t, secret(value,
		&coppicev1.Binding{Host: "api.test", Methods: []string{"GET"}, Paths: []string{"/user", "/repos/*", "/g%2Fp/*"}},
		&coppicev1.Binding{Host: "*.wild.test", Port: 8443}))
	for target, want := range map[string]bool{
		"GET https://api.test/user":              true,
		"GET https://API.test.:443/repos/a/b":    true,
		"PUT https://a.b.wild.test:8443/":        true,
		"GET http://api.test:443/user":           false,
		"GET https://api.test:444/user":          false,
		"GET https://sub.api.test/user":          false,
		"POST https://api.test/user":             false,
		"GET https://api.test/user/keys":         false,
		"GET https://api.test/repository":        false,
		"GET https://api.test/repos/a;../admin":  false,
		"GET https://api.test/repos%2Fother/x":   false,
		"GET https://api.test/g%2Fp/x":           true,
		"GET https://api.test/g/p/x":             false,
		"GET https://wild.test:8443/":            false,
		"GET https://notwild.test:8443/":         false,
		"TRACE https://a.wild.test:8443/":        false,
		"trace https://a.wild.test:8443/":        false,
		"CONNECT https://a.wild.test:8443/":      false,
		"GET https://a.wild.test.evil.test:8443": false,
	} {
		method, url, _ := strings.Cut(target, " ")
		req := r.prepared(request(method, url, "", "Authorization", token))
		assert.Equal(t, want, req.Header.Get("Authorization") == value, target)
	}
	for _, path := range []string{"/repos/..%2fadmin", "/repos/..;/admin", "/repos/../admin", "/repos//a", "/%75ser"} {
		_, err := r.Prepare(request("GET", "https://api.test"+path, "", "Authorization", token))
		assert.ErrorIs(t, err, ErrNeedsNormalPath, path)
	}
	assert.Equal(t, value, r.prepared(request("GET", "https://a.wild.test:8443//a/../b", "", "Authorization", token)).Header.Get("Authorization"))
	disguised := r.prepared(request("GET", "https://api.test/user", "", "Authorization", token, "X-HTTP-Method-Override", "DELETE"))
	assert.Equal(t, token, disguised.Header.Get("Authorization"))
	unrelated := placeholder.For("other", "TOKEN")
	assert.Equal(t, unrelated, r.prepared(request("GET", "https://api.test/user", "", "Authorization", unrelated)).Header.Get("Authorization"))
}

func TestAnyValueArrivesIntact(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		value := string(rapid.SliceOfN(rapid.Byte(), 1, 40).Draw(rt, "value"))
		r := granted(t, secret(value, inBasic, inQuery, inForm))
		req := request("POST", "https://api.test/?a=%2f+&key="+token+"&z", "user[password]="+token+"&b=1", "Content-Type", urlEncoded+"; charset=UTF-8")
		req.SetBasicAuth("me", token)
		_, password, _ := r.prepared(req).BasicAuth()
		require.Equal(rt, value, password)
		require.Regexp(rt, `^a=%2f\+&key=[^&]+&z$`, req.URL.RawQuery)
		require.Equal(rt, value, req.URL.Query().Get("key"))
		require.NoError(rt, req.ParseForm())
		require.Equal(rt, url.Values{"user[password]": {value}, "b": {"1"}}, req.PostForm)

		body, kind := multipartForm()
		req = r.prepared(request("POST", "https://api.test/", body, "Content-Type", kind))
		require.NoError(rt, req.ParseMultipartForm(maxForm))
		require.Equal(rt, map[string][]string{"user[password]": {value}, "comment": {token}}, req.MultipartForm.Value)
		require.EqualValues(rt, len(token), req.MultipartForm.File["user[password]"][0].Size)
	})
}

func TestOtherBodiesAreForwardedUnchanged(t *testing.T) {
	r := granted(t, secret(value, inForm))
	field := "user[password]=" + token
	parts, partsKind := multipartForm()
	for name, c := range map[string][2]string{
		"JSON":           {"application/json", `{"user[password]":"` + token + `"}`},
		"disguised JSON": {urlEncoded, `{"comment":"&` + field + `&"}`},
		"too large":      {urlEncoded, field + "&a=" + strings.Repeat("a", 2*maxForm)},
		"within a value": {urlEncoded, field + "x"},
		"cut short":      {partsKind, parts[:len(parts)-9]},
	} {
		req := request("POST", "https://api.test/", c[1], "Content-Type", c[0])
		req.ContentLength = -1
		got, err := io.ReadAll(r.prepared(req).Body)
		require.NoError(t, err)
		assert.True(t, c[1] == string(got), name)
	}
}

func TestAValueThatDoesNotFitIsRefused(t *testing.T) {
	r := granted(t, secret("a:b\r\nX-Smuggled: 1", inBearer))
	assert.Contains(t, r.refused(bearer("https://api.test/")).Reason, "line break")
	req := request("GET", "https://api.test/", "")
	req.SetBasicAuth(token, "")
	assert.Contains(t, r.refused(req).Reason, "colon")
}

func TestOneTimeCode(t *testing.T) {
	seed := secret("jbsw y3dp ehpk 3pxp", inForm)
	seed.Secret.Kind = coppicev1.SecretKind_SECRET_KIND_TOTP
	r := granted(t, seed)
	code := r.prepared(form("user[password]=" + token)).PostFormValue("user[password]")
	assert.True(t, totp.Validate(code, "JBSWY3DPEHPK3PXP"), "%s at %s", code, time.Now())
	_, page := r.response(request("GET", "https://api.test/", ""), 200, "you sent "+code)
	assert.Equal(t, "you sent ******", page)
}

func FuzzPrepare(f *testing.F) {
	parts, kind := multipartForm()
	f.Add("key="+token, "Bearer "+token, kind, parts)
	f.Add("a;key=%", "Basic Og==", urlEncoded, "user%5Bpassword%5D="+token)
	const value = "realvalue"
	r := granted(f, secret(value, inBearer, inQuery, inForm))
	f.Fuzz(func(t *testing.T, query, authorization, kind, body string) {
		if strings.Contains(query+authorization+kind+body, value) {
			return
		}
		req := request("POST", "https://api.test/", body, "Content-Type", kind, "Authorization", authorization)
		req.URL.RawQuery = query
		_, err := r.Prepare(req)
		require.NoError(t, err)
		req.URL.RawQuery, req.Header["Authorization"] = "", nil
		sent, err := httputil.DumpRequest(req, true)
		require.NoError(t, err)
		if count := bytes.Count(sent, []byte(value)); count > 0 {
			require.Equal(t, 1, count)
			_ = req.ParseMultipartForm(maxForm)
			require.Contains(t, req.PostForm["user[password]"], value)
		}
	})
}
