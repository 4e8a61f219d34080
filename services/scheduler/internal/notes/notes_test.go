package notes

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/symkey"
	"github.com/coppice/coppice/internal/testbed"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

const org = "acme"

type fakeKeys struct {
	credentialsv1.RecordKeyServiceClient
	revoked bool
}

func (k *fakeKeys) GetNoteKey(_ context.Context, req *credentialsv1.GetNoteKeyRequest, _ ...grpc.CallOption) (*credentialsv1.GetNoteKeyResponse, error) {
	if k.revoked {
		return nil, status.Error(codes.FailedPrecondition, "revoked")
	}
	key := symkey.Key(req.GetOrganisation()).Derive(req.GetLineageId())
	return &credentialsv1.GetNoteKeyResponse{
		LineageDigest: fmt.Sprintf("%x", key), NameDigest: fmt.Sprintf("%x", key.MAC("name", []byte(req.GetName()))), Key: key.Derive(req.GetName()),
	}, nil
}

type rig struct {
	*testing.T
	Store
	keys *fakeKeys
}

func newRig(t *testing.T) rig {
	t.Parallel()
	db, err := database.Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	keys := &fakeKeys{}
	return rig{t, Store{DB: db, Keys: keys}, keys}
}

func (r rig) put(key, value string, ifAbsent bool) (string, error) {
	response, err := r.PutNote(r.Context(), &gatewayv1.PutNoteRequest{
		Subject: &credentialsv1.Subject{Organisation: org, LineageId: "root", SessionId: "sibling"}, Key: key, Value: []byte(value), IfAbsent: ifAbsent,
	})
	return string(response.GetValue()), err
}

func (r rig) get(org, lineage, key string) (string, error) {
	response, err := r.GetNote(r.Context(), &gatewayv1.GetNoteRequest{Subject: &credentialsv1.Subject{Organisation: org, LineageId: lineage}, Key: key})
	return string(response.GetValue()), err
}

// hash is the Redis key of the only lineage that has notes.
func (r rig) hash() string {
	keys := r.DB.Redis.Keys(r.Context(), database.OrgKey(org, "notes", "*")).Val()
	require.Len(r, keys, 1)
	return keys[0]
}

func TestNotesAreEncryptedAndSharedWithinALineage(t *testing.T) {
	r := newRig(t)
	const key = "jar of login.test"
	for _, step := range []struct {
		value    string
		ifAbsent bool
		want     string
	}{{"", true, ""}, {"cookie one", true, ""}, {"cookie two", false, "cookie two"}} {
		stored, err := r.put(key, step.value, step.ifAbsent)
		require.NoError(t, err)
		require.Equal(t, step.want, stored)
	}
	value, err := r.get(org, "root", key)
	require.NoError(t, err)
	assert.Equal(t, "cookie two", value)
	assert.NotRegexp(t, "cookie|login", r.DB.Redis.HGetAll(t.Context(), r.hash()).Val())

	_, err = r.get(org, "root", "another key")
	assert.Equal(t, codes.NotFound, status.Code(err))
	_, err = r.get(org, "other", key)
	assert.Equal(t, codes.NotFound, status.Code(err))
	_, err = r.get("rival", "root", key)
	assert.Equal(t, codes.NotFound, status.Code(err))
	r.keys.revoked = true
	_, err = r.get(org, "root", key)
	assert.Equal(t, codes.FailedPrecondition, status.Code(err))
}

func TestTheLimitOfNotesInBytes(t *testing.T) {
	r, large := newRig(t), strings.Repeat("x", 16<<10)
	_, err := r.put("large", large+"x", false)
	require.Equal(t, codes.InvalidArgument, status.Code(err))
	count := 0
	for err = nil; err == nil && count < 3000; count++ {
		_, err = r.put(fmt.Sprint(count), large, false)
	}
	require.Equal(t, codes.ResourceExhausted, status.Code(err))
	require.InDelta(t, 2048, count, 10)
	_, err = r.put("0", large, false)
	require.NoError(t, err, "a full lineage can still replace a note")
}

func TestTheLimitOfNotes(t *testing.T) {
	r, padding := newRig(t), map[string]any{}
	_, err := r.put("first", "", false)
	require.NoError(t, err)
	for i := range 99_998 {
		padding[fmt.Sprint(i)] = ""
	}
	require.NoError(t, r.DB.Redis.HSet(t.Context(), r.hash(), padding).Err())
	_, err = r.put("last", "", false)
	assert.NoError(t, err)
	_, err = r.put("more", "", false)
	assert.ErrorContains(t, err, "100000 notes")
}
