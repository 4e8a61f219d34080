package egress

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// build builds a Dockerfile, and returns the log.
func (r *rig) build(name, dockerfile string, flags ...string) (string, error) {
	path := filepath.Join(r.t.TempDir(), "Dockerfile")
	require.NoError(r.t, os.WriteFile(path, []byte(dockerfile), 0o644))
	log, err := r.Command(r.ctx, append([]string{"template", "build", name, "--cold", "--dockerfile", path}, flags...)...).CombinedOutput()
	return string(log), err
}

func TestAddDownloadsThroughTheGateway(t *testing.T) {
	r := shared(t)
	var packed bytes.Buffer
	compressed := gzip.NewWriter(&packed)
	archive := tar.NewWriter(compressed)
	require.NoError(t, archive.WriteHeader(&tar.Header{Name: "inside", Mode: 0o640}))
	require.NoError(t, archive.Close())
	require.NoError(t, compressed.Close())

	other, modified := r.recordingSite(), time.Date(2020, 2, 2, 0, 0, 0, 0, time.UTC)
	var version, archives atomic.Int32
	site := r.site(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		switch req.URL.Path {
		case "/version":
			fmt.Fprint(w, version.Load())
		case "/files.tgz":
			archives.Add(1)
			w.Header().Set("Content-Encoding", "gzip")
			http.ServeContent(w, req, "", modified, bytes.NewReader(packed.Bytes()))
		case "/away":
			http.Redirect(w, req, other.url("/"), http.StatusFound)
		default:
			http.NotFound(w, req)
		}
	}))
	dockerfile := fmt.Sprintf("FROM scratch\nADD --checksum=sha256:%x --unpack %s /unpacked\nADD %[2]s?query /\nADD --chmod=644 %s /renamed",
		sha256.Sum256(packed.Bytes()), site.url("/files.tgz"), site.url("/version"))
	build := func() string {
		log, err := r.build("downloaded", dockerfile, "--allow", site.name)
		require.NoError(t, err, log)
		return log
	}
	build()
	version.Store(2)
	build()
	assert.EqualValues(t, 3, archives.Load(), "a file with a checksum is fetched once")

	s := r.create("--template", "downloaded")
	stat := func(name string) *v1.FileInfo {
		found, err := r.Files.StatFile(r.ctx, &v1.StatFileRequest{Session: s.id, Location: client.Locate(name, "")})
		require.NoError(t, err)
		return found.GetFile()
	}
	assert.EqualValues(t, 0o640, stat("/unpacked/inside").GetMode())
	assert.EqualValues(t, 0o600, stat("/files.tgz").GetMode())
	assert.Equal(t, modified, stat("/files.tgz").GetModifyTime().AsTime())
	var renamed bytes.Buffer
	require.NoError(t, r.Download(r.ctx, s.id, "/renamed", &renamed, client.TransferOptions{}))
	assert.Equal(t, "2", renamed.String())

	for source, why := range map[string]string{
		other.url("/"):    other.name,
		site.url("/away"): other.name,
		site.url("/gone"): "404 Not Found",
		fmt.Sprintf("--checksum=sha256:%064d %s", 0, site.url("/version")): `the checksum of "version" is sha256:d4735e3a`,
	} {
		log, err := r.build("not-downloaded", "FROM scratch\nADD "+source+" /", "--allow", site.name)
		assert.Error(t, err)
		assert.Regexp(t, "line 2: .*"+why, log)
	}
	assert.Empty(t, other.take())
}

func TestASecretMountHoldsThePlaceholder(t *testing.T) {
	r := shared(t)
	site := r.recordingSite()
	r.bind(site.host, "the real value", &v1.Secret{})
	dockerfile := fmt.Sprintf(`FROM template://base
RUN --network=none ! curl -sSf %[1]s
RUN --mount=type=secret,id=%[2]s,uid=1000,required --mount=type=secret,id=%[2]s,env=TOKEN --mount=type=secret,id=optional <<END
set -e
echo mounted $(stat -c '%%a %%n' /run/secrets/*) $TOKEN
curl -sSf -H "Authorization: Bearer $(cat /run/secrets/*)" %[1]s
END
RUN test -z "$TOKEN" && test ! -e /run/secrets
`, site.url("/"), strings.ToLower(strings.ReplaceAll(site.secretName(), "_", "-")))
	log, err := r.build("with-secret", dockerfile, "--secret", site.secretName())
	require.NoError(t, err, log)
	assert.Regexp(t, `mounted 400 /run/secrets/secret-h\d+ coppice_[0-9a-f]{32}\n`, log)
	requests := site.take()
	require.Len(t, requests, 1)
	assert.Equal(t, "Bearer the real value", requests[0].Header.Get("Authorization"))

	log, err = r.build("with-secret", "FROM scratch\nRUN --mount=type=secret,id=TOKEN,required true")
	assert.Error(t, err)
	assert.Contains(t, log, `line 2: the secret "TOKEN" is required: build with --secret TOKEN`)
}
