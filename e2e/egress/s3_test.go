//go:build long

package egress

import (
	"crypto/tls"
	_ "embed"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/internal/testbed/minio"
)

//go:embed testdata/s3.py
var s3Script string

// forward passes each connection's bytes on unchanged.
func forward(from net.Listener, to string) {
	for client, err := from.Accept(); err == nil; client, err = from.Accept() {
		go func() {
			defer client.Close()
			if server, err := net.Dial("tcp", to); err == nil {
				go func() { _, _ = io.Copy(server, client); server.Close() }()
				_, _ = io.Copy(client, server)
			}
		}()
	}
}

// installBotocore copies AWS's Python client from the tests' tools into the home directory.
func (s session) installBotocore() {
	packages, err := filepath.Glob("../../.tools/python/moto/lib/*/site-packages")
	require.NoError(s.t, err)
	require.Len(s.t, packages, 1, "run `make test-deps` first")
	archive := filepath.Join(s.t.TempDir(), "botocore.tar")
	testbed.Run(s.t, "sh", "-ec", `cd "$1"; tar -cf "$2" --exclude=botocore/data botocore dateutil jmespath urllib3 $(find . -maxdepth 1 -name six.py)
		tar -rf "$2" botocore/data/s3 botocore/data/*.json*`, "sh", packages[0], archive)
	s.coppice("cp", archive, s.id+":botocore.tar")
	s.sh("tar -xf botocore.tar")
}

func TestSignedS3Requests(t *testing.T) {
	r := shared(t)
	store, err := minio.Start()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	bucket, err := store.NewBucket()
	require.NoError(t, err)
	h, address := r.host(), strings.TrimPrefix(store.URL, "http://")
	go forward(h.listeners[80], address)
	go forward(tls.NewListener(h.listeners[443], &tls.Config{Certificates: []tls.Certificate{r.internet.certificate}}), address)

	const stored = "{'colour': 'green'}"
	var keys, want []string
	for key, outcome := range map[string]string{
		"/leading": stored, "a+b c": stored, "100% %2F%41": stored, "é/日本語 🌳": stored, "a..b/~;=&?#*|{}": stored,
		// MinIO stores no such keys. Had their paths been changed, it would answer SignatureDoesNotMatch.
		"a//b": "XMinioInvalidObjectName", "a/../b": "XMinioInvalidResourceName", "a/./b": "XMinioInvalidResourceName",
	} {
		keys, want = append(keys, "'"+key+"'"), append(want, key+" "+outcome)
	}
	// The policy goes by paths, but not by this host's.
	s := r.create("--allow", h.name, "--policy", r.setPolicy(`package test
		decision := {"verdict": "deny"} if { input.host == "other.test"; input.path == "/admin" } else := data.coppice.builtin.decision`))
	s.installBotocore()
	s.write("s3.py", s3Script)
	for _, endpoint := range []string{h.url(""), "http://" + h.name} {
		assert.Equal(t, strings.Join(want, "\n"), s.sh(fmt.Sprintf("AWS_EC2_METADATA_DISABLED=true python3 s3.py %s %s %s %s %s",
			endpoint, minio.User, store.Password, bucket["bucket"], strings.Join(keys, " "))), endpoint)
	}
}
