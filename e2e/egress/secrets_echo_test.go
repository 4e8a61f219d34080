package egress

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	grpcgzip "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// unescapedParts returns the two parts of a valueThatNeedsEscaping that no escaping changes.
func unescapedParts(value string) []string { return []string{value[:26], value[len(value)-26:]} }

// echoSite is a host that sends its secret back in many different ways.
func echoSite(value string) *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("/request", func(w http.ResponseWriter, req *http.Request) {
		fmt.Fprintf(w, "%s\n%s\n%s\n", req.Header.Get("X-Key"), req.Header.Get("Authorization"), req.URL.RawQuery)
	})
	mux.HandleFunc("/escaped", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, url.QueryEscape(value), html.EscapeString(value))
		_ = json.NewEncoder(w).Encode(value)
	})
	mux.HandleFunc("/head", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Link", value)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Trailer", "Last")
		fmt.Fprintln(w, "body")
		w.(http.Flusher).Flush()
		w.Header().Set("Last", value)
	})
	mux.HandleFunc("/bytewise", func(w http.ResponseWriter, _ *http.Request) {
		for _, b := range []byte("<" + value + ">") {
			_, _ = w.Write([]byte{b})
			w.(http.Flusher).Flush()
		}
	})
	mux.HandleFunc("/file", func(w http.ResponseWriter, req *http.Request) {
		http.ServeContent(w, req, "file.txt", time.Time{}, strings.NewReader("<"+value+">"))
	})
	mux.HandleFunc("/packed/{coding}", func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Encoding", req.PathValue("coding"))
		var packed io.WriteCloser
		switch req.PathValue("coding") {
		case "deflate":
			packed = zlib.NewWriter(w)
		case "br":
			packed = brotli.NewWriter(w)
		case "zstd":
			packed, _ = zstd.NewWriter(w)
		default:
			packed = gzip.NewWriter(w)
		}
		fmt.Fprint(packed, "<"+value+">")
		_ = packed.Close()
	})
	for path, raw := range map[string]string{
		"/status":    "HTTP/1.1 401 " + value + "\r\n\r\n<" + value + ">",
		"/malformed": value + "\r\n\r\n",
		"/surplus":   "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok" + value,
	} {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				_, _ = io.WriteString(conn, raw)
				_ = conn.Close()
			}
		})
	}
	return mux
}

func TestAnEchoIsMaskedInEveryFraming(t *testing.T) {
	r := shared(t)
	value := valueThatNeedsEscaping()
	h := r.site(echoSite(value))
	r.bind(h, value, everyPosition())
	s := r.create("--secret", h.secretName(), "--allow", h.name)
	stars := strings.Repeat("*", len(value))
	curl := func(args string) string {
		output := s.sh(fmt.Sprintf("SECRET=$%s; curl -sS %s", h.secretName(), args))
		for _, half := range unescapedParts(value) {
			require.NotContains(t, output, half, args)
		}
		return output
	}

	for _, version := range []string{"--http1.1 ", "--http2 "} {
		assert.Regexp(t, `^\*+\nBasic \*+=*\nkey=\*+$`, curl(version+`-H "X-Key: $SECRET" -u "me:$SECRET" `+h.url("/request?key=$SECRET")))
		assert.Regexp(t, `^\*+ \*+\n"\*+"$`, curl(version+h.url("/escaped")))
		assert.Regexp(t, `(?is)link: \*+\s.*last: \*+`, curl(version+"-D - "+h.url("/head")))
		assert.Equal(t, strings.Repeat("<"+stars+">", 6), curl(version+"--compressed '"+h.url("/{bytewise,file,packed/gzip,packed/deflate,packed/br,packed/zstd}'")))
		assert.Equal(t, "<**** ***** *>", curl(fmt.Sprintf("%s -w ' ' -r 0-4 %s --next -s -w ' ' -r 5-9 %[2]s --next -s -r -2 %[2]s", version, h.url("/file"))))
		assert.Contains(t, curl(version+h.url("/packed/unheard-of")), "response-not-inspectable")
	}
	assert.Equal(t, "<"+stars+">", curl("http://"+h.name+"/file"))
	assert.Contains(t, curl("--http1.1 -i "+h.url("/status")), "<"+stars+">")
	assert.Contains(t, curl("--http1.1 "+h.url("/malformed")), "malformed")

	r.coppice("update", s.id, "--remove-secret", h.secretName())
	assert.Equal(t, "<"+stars+">", s.sh("curl -sS "+h.url("/file")))
}

func TestEventsFlowWhileTheyAreMasked(t *testing.T) {
	r := shared(t)
	value, seen := valueThatNeedsEscaping(), make(chan struct{})
	mux := http.NewServeMux()
	mux.HandleFunc("/seen", func(http.ResponseWriter, *http.Request) { seen <- struct{}{} })
	mux.HandleFunc("/events", func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		w.Header().Set("Content-Encoding", "gzip")
		packed := gzip.NewWriter(w)
		defer packed.Close()
		for _, piece := range []string{"data: one\ndata: " + value[:9], value[9:] + "\n"} {
			fmt.Fprint(packed, piece)
			_ = packed.Flush()
			w.(http.Flusher).Flush()
			select {
			case <-seen:
			case <-req.Context().Done():
			}
		}
	})
	h := r.site(mux)
	r.setSecret(h.secretName(), value, "--host", h.name)
	assert.Equal(t, "data: one\ndata: "+strings.Repeat("*", len(value)), r.create("--secret", h.secretName()).sh(
		fmt.Sprintf(`curl -sSN --compressed %s | while read -r line; do echo "$line"; curl -sS %s; done`, h.url("/events"), h.url("/seen"))))
}

func TestACompressedGRPCAnswerIsMasked(t *testing.T) {
	r := shared(t)
	value := valueThatNeedsEscaping()
	h := r.site(grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		if err := stream.RecvMsg(&wrapperspb.StringValue{}); err != nil {
			return err
		}
		if err := stream.SendMsg(wrapperspb.String(value)); err != nil {
			return err
		}
		return fmt.Errorf("bad key %s", value)
	})))
	r.setSecret(h.secretName(), value, "--host", h.name)
	s := r.create("--secret", h.secretName())
	frame := func(compressed byte, payload []byte) string {
		return string(binary.BigEndian.AppendUint32([]byte{compressed}, uint32(len(payload)))) + string(payload)
	}
	// The server answers in the request's compression, whatever else is accepted.
	var empty bytes.Buffer
	require.NoError(t, gzip.NewWriter(&empty).Close())
	s.write("request", frame(1, empty.Bytes()))
	head := s.sh("curl -sS -D - -o answer --data-binary @request -H 'Content-Type: application/grpc' -H 'TE: trailers' -H 'Grpc-Encoding: " +
		grpcgzip.Name + "' " + h.url("/test.Echo/Say"))
	assert.Contains(t, head, "grpc-encoding: gzip")
	assert.Regexp(t, `grpc-message: bad key \*+(\s|$)`, head)
	masked, err := proto.Marshal(wrapperspb.String(strings.Repeat("*", len(value))))
	require.NoError(t, err)
	assert.Equal(t, base64.StdEncoding.EncodeToString([]byte(frame(0, masked))), s.sh("base64 -w0 answer"))
}

// records returns the directories of the logs, Redis and the vault.
func (r *rig) records() []string {
	return []string{filepath.Join(r.DataDir, "log"), filepath.Join(r.DataDir, "state", "redis"), filepath.Join(r.DataDir, "state", "credentials")}
}

// filesWith lists the files under the paths that contain any of the texts.
func (r *rig) filesWith(texts []string, paths ...string) string {
	r.t.Helper()
	for _, path := range paths {
		require.DirExists(r.t, path)
	}
	// Files disappear during the search. grep prints nothing about that, but exits with an error.
	grep := exec.CommandContext(r.ctx, "grep", append([]string{"-rlsF", "-e", strings.Join(texts, "\n")}, paths...)...)
	grep.Env = append(os.Environ(), "LC_ALL=C")
	found, err := grep.CombinedOutput()
	require.Contains(r.t, []int{0, 1, 2}, grep.ProcessState.ExitCode(), "%v: %s", err, found)
	return string(found)
}

func TestNoSecretValueIsStoredOrShown(t *testing.T) {
	r := shared(t)
	value, queryValue := valueThatNeedsEscaping(), valueThatNeedsEscaping()[:26]
	h := r.site(echoSite(value))
	r.bind(h, value, everyPosition())
	s := r.create("--secret", h.secretName(), "--disk", "3GiB")
	placeholder := s.sh("echo $" + h.secretName())
	s.sh(fmt.Sprintf(`SECRET=$%s; curl -sSi --http1.1 -H "X-Key: $SECRET" -u "me:$SECRET" -d "password=$SECRET" \
		"%s/{request,escaped,head,file,packed/gzip,packed/odd,status,malformed,surplus}?key=$SECRET&search=%s" >answers
		echo $SECRET >>answers; cp answers /dev/shm`, h.secretName(), h.url(""), queryValue))
	r.coppice("snapshot", "--full", "--wait-stored", s.id)
	forms := append(unescapedParts(value), base64.StdEncoding.EncodeToString([]byte("me:" + value))[4:36])

	var audit string
	r.eventually(func(c *assert.CollectT) {
		var err error
		audit, err = r.Coppice(r.ctx, "audit", "--json", "--session", s.id, "--secret", h.secretName())
		require.NoError(c, err)
		assert.Contains(c, audit, "/surplus")
	})
	assert.Contains(t, audit, `"search"`)
	shown := audit + r.coppice("secret", "ls", "--json") + r.coppice("inspect", "--json", s.id)
	for _, text := range append(forms, queryValue) {
		assert.NotContains(t, shown, text)
	}

	snapshots := r.Volume("snapshots", s.id)
	assert.GreaterOrEqual(t, strings.Count(r.filesWith([]string{placeholder}, snapshots), "\n"), 2, "the search must cover memory and disk")
	assert.Empty(t, r.filesWith(forms, snapshots))
	assert.NotEmpty(t, r.filesWith([]string{h.secretName()}, r.records()...), "the search must cover Redis")
	assert.Empty(t, r.filesWith(append(forms, queryValue), r.records()...))
}
