//go:build long

package main

import (
	"crypto/rand"
	"io"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/testbed"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The template docker starts on the driver's kernel, with Linux's own overlays, bridges and NAT.
func TestDockerOnTheGuestKernel(t *testing.T) {
	variant, archive, err := baseimage.EnsureVariant(t.Context(), baseimage.CacheDir, "docker", io.Discard)
	require.NoError(t, err)
	tree, disk := t.TempDir(), filepath.Join(t.TempDir(), "disk")
	testbed.Run(t, "tar", "--extract", "--numeric-owner", "--file", archive, "--directory", tree)
	testbed.Run(t, "install", "-D", "../../../.tools/test-images/bin/busybox", filepath.Join(tree, "image/bin/busybox"))
	testbed.Run(t, "mkfs.ext4", "-q", "-d", tree, disk, "2G")

	ctx, conn := bootUnderQEMU(t, disk, 1024, 20*time.Minute)
	_, err = guestv1.NewControlServiceClient(conn).Bind(ctx, &guestv1.BindRequest{
		SessionId: "docker", Entropy: []byte(rand.Text() + rand.Text()), User: baseimage.User,
	}, grpc.WaitForReady(true))
	require.NoError(t, err)
	sh := func(script string, args ...string) string {
		output, exit := runIn(ctx, t, conn, &coppicev1.Command{Args: append([]string{"sh", "-ec", script, "sh"}, args...)})
		require.Zero(t, exit.GetCode(), "%s\n%s", script, output)
		return output
	}

	assert.NotContains(t, sh("cat /proc/modules"), "overlay", "only Docker loads its modules")
	sh(`"$@" >/tmp/log 2>&1 &
		until docker version >/dev/null 2>&1; do [ -e /proc/$! ] || { cat /tmp/log; exit 1; }; sleep 1; done`, variant.Start...)
	assert.Equal(t, "overlay2", sh("docker info --format '{{.Driver}}'"))
	sh(`tar -C /image -c . | docker import - busybox
		docker network create net
		docker run -d --name web --network net -p 8080:80 busybox busybox httpd -f -h /bin`)
	sh("curl -fsS --retry 5 --retry-all-errors -o /dev/null http://100.64.0.2:8080/busybox")
	assert.Contains(t, sh(`docker run --rm --network net busybox busybox sh -ec 'busybox wget -qO /dev/null http://web/busybox; echo $SSL_CERT_FILE'`), "/dev/.coppice/")
	assert.Contains(t, sh("sudo iptables -t nat -S POSTROUTING"), "MASQUERADE")
}
