package scrub

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

type compressor interface {
	io.WriteCloser
	Flush() error
}

var compressors = map[string]func(io.Writer) compressor{
	"gzip":    func(w io.Writer) compressor { return gzip.NewWriter(w) },
	"deflate": func(w io.Writer) compressor { return zlib.NewWriter(w) },
	"br":      func(w io.Writer) compressor { return brotli.NewWriter(w) },
	"zstd":    func(w io.Writer) compressor { z, _ := zstd.NewWriter(w); return z },
}

func compress(coding, text string) string {
	var out bytes.Buffer
	w := compressors[coding](&out)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return out.String()
}

// fetch hands use the scrubbed response of a real server.
func fetch(t *testing.T, http2 bool, handler http.HandlerFunc, use func(*http.Response)) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = http2
	server.StartTLS()
	defer server.Close()
	req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL, nil)
	req.Header.Set("Accept-Encoding", "gzip")
	scrubber := New(req, sourceOf(secret, "plaintoken"))
	server.Client().Timeout = time.Minute
	resp, err := server.Client().Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	require.NoError(t, scrubber.Response(resp))
	use(resp)
}

// scrubbed is the body of a made-up response. Headers are names and values in turn.
func scrubbed(status int, body string, headers ...string) (string, error) {
	resp := &http.Response{StatusCode: status, Header: http.Header{}, ContentLength: -1, Body: io.NopCloser(strings.NewReader(body))}
	for i := 0; i < len(headers); i += 2 {
		resp.Header.Add(headers[i], headers[i+1])
	}
	if err := New(httptest.NewRequest(http.MethodGet, "/", nil), sourceOf(secret)).Response(resp); err != nil {
		return "", err
	}
	got, err := io.ReadAll(io.LimitReader(resp.Body, 64<<20))
	return string(got), err
}

func TestHeadersAndTrailers(t *testing.T) {
	for _, http2 := range []bool{false, true} {
		fetch(t, http2, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Announced")
			w.Header().Set("Echo", "<"+secret+">")
			w.Header().Set("X-plaintoken", "1")
			_, _ = io.WriteString(w, secret)
			w.Header().Set("Announced", secret)
			w.Header().Set(http.TrailerPrefix+"Surprise", secret)
		}, func(resp *http.Response) {
			assert.Equal(t, "<"+stars+">", resp.Header.Get("Echo"))
			assert.NotContains(t, resp.Header, "X-Plaintoken")
			body, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.Equal(t, stars, string(body))
			assert.Equal(t, http.Header{"Announced": {stars}, "Surprise": {stars}}, resp.Trailer)
		})
	}
}

func TestStatusText(t *testing.T) {
	resp := &http.Response{StatusCode: http.StatusUnauthorized, Status: "401 Bad " + secret, Body: http.NoBody}
	require.NoError(t, New(httptest.NewRequest(http.MethodHead, "/", nil), sourceOf(secret)).Response(resp))
	assert.Equal(t, "401 Bad "+stars, resp.Status)
}

func TestCompressedEventsFlow(t *testing.T) {
	for coding, newCompressor := range compressors {
		t.Run(coding, func(t *testing.T) {
			next := make(chan string)
			fetch(t, false, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Encoding", coding)
				w.(http.Flusher).Flush()
				packed := newCompressor(w)
				defer packed.Close()
				for event := range next {
					_, _ = io.WriteString(packed, event)
					_ = packed.Flush()
					w.(http.Flusher).Flush()
				}
			}, func(resp *http.Response) {
				defer close(next)
				assert.Empty(t, resp.Header.Get("Content-Encoding"))
				for _, step := range [][2]string{{"one\n\n", "one\n\n"}, {"two\n" + secret[:9], "two\n"}, {secret[9:] + "\n\n", stars + "\n\n"}} {
					next <- step[0]
					got := make([]byte, len(step[1]))
					_, err := io.ReadFull(resp.Body, got)
					require.NoError(t, err)
					assert.Equal(t, step[1], string(got))
				}
			})
		})
	}
}

func TestTwoCompressions(t *testing.T) {
	got, err := scrubbed(200, compress("br", compress("gzip", secret)), "Content-Encoding", "GZIP, identity", "Content-Encoding", "br")
	require.NoError(t, err)
	assert.Equal(t, stars, got)
}

func TestWhatCannotBeInspectedFails(t *testing.T) {
	for name, c := range map[string]struct {
		status  int
		headers []string
	}{
		"unknown compression":    {200, []string{"Content-Encoding", "compress"}},
		"not as announced":       {200, []string{"Content-Encoding", "gzip"}},
		"too many layers":        {200, []string{"Content-Encoding", "gzip,gzip,gzip"}},
		"part not asked for":     {206, []string{"Content-Range", "bytes 0-5/99"}},
		"other protocol":         {101, []string{"Upgrade", "h2c"}},
		"unknown in gRPC":        {200, []string{"Content-Type", "application/grpc", "Grpc-Encoding", "snappy"}},
		"not messages":           {200, []string{"Content-Type", "application/grpc"}},
		"compressed gRPC base64": {200, []string{"Content-Type", "application/grpc-web-text", "Grpc-Encoding", "gzip"}},
	} {
		got, err := scrubbed(c.status, secret, c.headers...)
		require.Error(t, err, name)
		assert.Empty(t, got, name)
	}
}

func TestRequestsOfferOnlyWhatCanBeInspected(t *testing.T) {
	req := httptest.NewRequest(http.MethodGet, "/", nil)
	req.Header = http.Header{
		"Accept-Encoding": {"gzip;q=0.5, dcb, *", "br"}, "Grpc-Accept-Encoding": {"snappy"},
		"Sec-Websocket-Extensions": {"permessage-deflate"}, "Range": {"bytes=0-1,2-3"},
	}
	New(req, sourceOf(secret))
	assert.Equal(t, http.Header{"Accept-Encoding": {"gzip;q=0.5,br"}, "Grpc-Accept-Encoding": {"identity"}}, req.Header)
}

func TestARangeIsThatRangeOfTheMaskedWhole(t *testing.T) {
	padding := strings.Repeat("0123456789", 12)
	file := secret + padding + secret + padding + secret
	serve := func(req *http.Request, content string) *http.Response {
		w := httptest.NewRecorder()
		http.ServeContent(w, req, "file.txt", time.Time{}, strings.NewReader(content))
		return w.Result()
	}
	rapid.Check(t, func(t *rapid.T) {
		first, size := rapid.IntRange(0, len(file)+9).Draw(t, "first"), rapid.IntRange(0, 40).Draw(t, "size")
		for _, asked := range []string{fmt.Sprint(first, "-", first+size), fmt.Sprint(first, "-"), fmt.Sprint("-", first+1)} {
			req := httptest.NewRequest(http.MethodGet, "/", nil)
			req.Header.Set("Range", "bytes="+asked)
			want := serve(req, strings.ReplaceAll(file, secret, stars)) //nolint:bodyclose // It is a buffer.
			scrubber := New(req, sourceOf(secret))
			got := serve(req, file) //nolint:bodyclose // It is a buffer.
			require.NoError(t, scrubber.Response(got))
			require.Equal(t, want.StatusCode, got.StatusCode)
			require.Equal(t, want.Header.Get("Content-Range"), got.Header.Get("Content-Range"))
			if want.StatusCode == http.StatusPartialContent {
				wantBody, _ := io.ReadAll(want.Body)
				gotBody, err := io.ReadAll(got.Body)
				require.NoError(t, err)
				require.Equal(t, string(wantBody), string(gotBody))
				require.Equal(t, want.Header.Get("Content-Length"), got.Header.Get("Content-Length"))
			}
		}
	})
}

func FuzzRanges(f *testing.F) {
	f.Add("bytes=3-9", "bytes 0-22/23")
	f.Add("bytes=-999999999999999999", "bytes 5-2/0")
	f.Fuzz(func(t *testing.T, asked, answered string) {
		req := httptest.NewRequest(http.MethodGet, "/", nil)
		req.Header.Set("Range", asked)
		resp := &http.Response{StatusCode: http.StatusPartialContent, Header: http.Header{"Content-Range": {answered}}, Body: io.NopCloser(strings.NewReader(secret))}
		if New(req, sourceOf(secret)).Response(resp) == nil {
			got, _ := io.ReadAll(resp.Body)
			require.Empty(t, strings.Trim(string(got), "*"))
		}
	})
}
