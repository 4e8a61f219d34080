package main

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

func TestDownloadChecksThePublishedChecksum(t *testing.T) {
	const release, archive = "v1.15.1-x86_64", "firecracker-v1.15.1-x86_64.tgz"
	site := t.TempDir()
	published := filepath.Join(site, "v1.15.1", archive)
	require.NoError(t, os.Mkdir(filepath.Dir(published), 0o755))
	require.NoError(t, os.Mkdir(filepath.Join(site, "release-"+release), 0o755))
	programs := []string{"firecracker", "jailer"}
	for _, name := range programs {
		require.NoError(t, os.WriteFile(filepath.Join(site, "release-"+release, name+"-"+release), []byte("#!/bin/sh\necho "+name), 0o644))
	}
	testbed.Run(t, "tar", "-czf", published, "-C", site, "release-"+release)
	content, err := os.ReadFile(published)
	require.NoError(t, err)
	server := httptest.NewServer(http.FileServer(http.Dir(site)))
	defer server.Close()

	target := filepath.Join(t.TempDir(), "bin")
	download := func() (string, error) {
		cmd := exec.Command("../../../scripts/download-firecracker", target)
		cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "FIRECRACKER_RELEASES=" + server.URL}
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	refused := func(reason string) {
		t.Helper()
		output, err := download()
		assert.Error(t, err)
		assert.Contains(t, output, reason)
		assert.NoDirExists(t, target)
	}
	publishSumOf := func(content []byte) {
		require.NoError(t, os.WriteFile(published+".sha256.txt", fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(content), archive), 0o644))
	}

	refused("Could not download")
	require.NoError(t, os.WriteFile(published+".sha256.txt", nil, 0o644))
	refused("does not match")
	publishSumOf([]byte("something else"))
	refused("does not match")

	publishSumOf(content)
	output, err := download()
	require.NoError(t, err, output)
	for _, name := range programs {
		assert.Equal(t, name+"\n", testbed.Run(t, filepath.Join(target, name)))
	}
}
