package main

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/internal/testbed/minio"
	"github.com/coppice/coppice/plugins/storage"
	"github.com/coppice/coppice/plugins/storage/storagetest"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

func TestOnMinIO(t *testing.T) {
	server, err := minio.Start()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	path := testbed.Bin(t, "coppice-storage-s3")
	bucket := func(t *testing.T) map[string]any {
		settings, err := server.NewBucket()
		require.NoError(t, err)
		settings["prefix"] = "/a/folder/"
		return settings
	}
	start := func(t *testing.T, settings map[string]any, env ...string) storage.Client {
		plugin, err := pluginhost.Start(pluginhost.Spec{Contract: storage.Contract, Path: path, Settings: settings, StateDir: t.TempDir(), Env: env})
		require.NoError(t, err)
		t.Cleanup(plugin.Close)
		return storage.NewClient(plugin)
	}
	put := func(t *testing.T, client storage.Client, data []byte) error {
		_, err := client.Write(t.Context(), &storagev1.PutHeader{Key: "k", Size: uint64(len(data)), Condition: &storagev1.PutHeader_IfAbsent{IfAbsent: true}}, data)
		return err
	}
	get := func(t *testing.T, client storage.Client) ([]byte, error) {
		data, _, err := client.Read(t.Context(), &storagev1.GetRequest{Key: "k"}, nil)
		return data, err
	}

	t.Run("Conformance", func(t *testing.T) { storagetest.Run(t, storagetest.Plugin{Path: path, Settings: bucket}) })

	t.Run("CredentialsComeFromTheEnvironment", func(t *testing.T) {
		settings := bucket(t)
		delete(settings, "access_key_id")
		delete(settings, "secret_access_key")
		assert.NoError(t, put(t, start(t, settings, "AWS_ACCESS_KEY_ID="+minio.User, "AWS_SECRET_ACCESS_KEY="+server.Password), nil))
		_, err := get(t, start(t, settings, "AWS_ACCESS_KEY_ID="+minio.User, "AWS_SECRET_ACCESS_KEY=wrong"))
		assert.Equal(t, codes.PermissionDenied, status.Code(err), err)
	})

	t.Run("MissingBucketIsNotAMissingObject", func(t *testing.T) {
		settings := bucket(t)
		settings["bucket"] = "never-made"
		_, err := get(t, start(t, settings))
		assert.Equal(t, codes.InvalidArgument, status.Code(err), err)
		assert.ErrorContains(t, err, "never-made")
	})

	t.Run("ObjectLargerThanSpoolMemory", func(t *testing.T) {
		client, data := start(t, bucket(t)), bytes.Repeat([]byte("0123456"), spoolMemory/6)
		require.NoError(t, put(t, client, data))
		got, err := get(t, client)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(data, got))
	})

	t.Run("AStoreThatIgnoresConditionsIsRefused", func(t *testing.T) {
		target, _ := url.Parse(server.URL)
		ignoresConditions := httptest.NewServer(&httputil.ReverseProxy{
			Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = target.Scheme, target.Host },
			ModifyResponse: func(r *http.Response) error {
				if r.StatusCode == http.StatusPreconditionFailed {
					defer r.Body.Close()
					r.StatusCode, r.Header, r.Body, r.ContentLength = http.StatusOK, http.Header{}, http.NoBody, 0
				}
				return nil
			},
		})
		defer ignoresConditions.Close()
		settings := bucket(t)
		settings["endpoint"] = ignoresConditions.URL
		assert.ErrorContains(t, put(t, start(t, settings), nil), "does not honour")
	})

	t.Run("CorruptedUploadIsNotStored", func(t *testing.T) {
		proxy, err := server.NewProxy("127.0.0.1")
		require.NoError(t, err)
		defer proxy.Close()
		settings := bucket(t)
		settings["endpoint"] = proxy.URL
		client := start(t, settings)
		for _, fault := range []minio.Fault{minio.Corrupt, minio.Truncate} {
			proxy.Hook(func(r minio.Request) minio.Fault {
				return map[bool]minio.Fault{true: fault}[r.Method == http.MethodPut && r.Bytes > 0]
			})
			assert.Equal(t, codes.Unavailable, status.Code(put(t, client, []byte("content"))), fault)
			_, err := get(t, client)
			assert.Equal(t, codes.NotFound, status.Code(err), fault)
		}
	})
}
