package inject

import (
	"encoding/base64"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestASessionWithoutSecretsMakesNoCalls(t *testing.T) {
	s := New(Clients{}, nil, nil, nil)
	defer s.Close()
	assert.Empty(t, s.Bindings(t.Context()))
	exchange, err := s.Prepare(bearer("https://api.test/"))
	require.NoError(t, err)
	assert.NoError(t, exchange.Scrub(&http.Response{Header: header([]string{"Content-Encoding", "unknown"})}))
}

func TestTheFirstRequestWaitsForTheGrants(t *testing.T) {
	r := newRig(t, &sync.Map{}, "root")
	time.AfterFunc(20*time.Millisecond, func() { r.grant(secret(value, inBearer)) })
	req := bearer("https://api.test/")
	exchange, err := r.Prepare(req)
	require.NoError(t, err)
	assert.Equal(t, "Bearer "+value, req.Header.Get("Authorization"))
	assert.Equal(t, []string{"TOKEN"}, exchange.Secrets())
	assert.Equal(t, "failed: "+stars, exchange.mask("failed: "+value))
}

func TestDuringAnOutageOfTheCredentialsService(t *testing.T) {
	r := newRig(t, &sync.Map{}, "root")
	r.expireWait()
	assert.Equal(t, 503, r.refused(request("GET", "https://api.test/", "")).Status, "nothing is known to scrub")

	lost := r.grant(secret(value, inBearer)).state.replaced
	r.answers <- nil
	<-lost
	r.expireWait()
	assert.Equal(t, 503, r.refused(bearer("https://api.test/")).Status)
	_, page := r.response(request("GET", "https://api.test/", ""), 200, value)
	assert.Equal(t, stars, page)
	assert.Len(t, r.Bindings(t.Context()), 1)

	r.grant(secret(value, inBearer))
	assert.Equal(t, "Bearer "+value, r.prepared(bearer("https://api.test/")).Header.Get("Authorization"))
	r.Close()
	assert.Equal(t, 503, r.refused(bearer("https://api.test/")).Status)
}

func TestARevocationAppliesWhileValuesCannotBeRead(t *testing.T) {
	r := granted(t, secret(value, inBearer))
	exchange, err := r.Prepare(bearer("https://api.test/"))
	require.NoError(t, err)
	r.answers <- nil
	r.listed <- &credentialsv1.WatchGrantsResponse{Grants: []*credentialsv1.Grant{secret("", inBearer)}}
	assert.Nil(t, exchange.CheckSecrets(t.Context(), r.Session))

	r.listed <- &credentialsv1.WatchGrantsResponse{}
	<-r.changes
	assert.Equal(t, "secret-revoked", exchange.CheckSecrets(t.Context(), r.Session).Rule)
	assert.Empty(t, r.Bindings(t.Context()))
}

func TestRotationAndRevocation(t *testing.T) {
	r := granted(t, secret(value, inBearer))
	earlier, err := r.Prepare(request("GET", "https://api.test/events", ""))
	require.NoError(t, err)
	r.grant(secret("second", inBearer))
	assert.Equal(t, "Bearer second", r.prepared(bearer("https://api.test/")).Header.Get("Authorization"))
	assert.Equal(t, stars+" ******", earlier.mask(value+" second"))

	r.grant()
	assert.Empty(t, r.Bindings(t.Context()))
	assert.Equal(t, "Bearer "+token, r.prepared(bearer("https://api.test/")).Header.Get("Authorization"))
	_, page := r.response(request("GET", "http://api.test:8080/", ""), 200, value+" second")
	assert.Equal(t, stars+" ******", page)
}

func TestASecretThatIsTakenAwayIsStillMasked(t *testing.T) {
	r := granted(t, secret(value, inBearer))
	next := r.WithSecrets(r.subject, nil)
	defer next.Close()
	r.Close()
	req := bearer("https://api.test/")
	exchange, err := next.Prepare(req)
	require.NoError(t, err)
	assert.Equal(t, "Bearer "+token, req.Header.Get("Authorization"))
	assert.Equal(t, stars, exchange.mask(value))
}

func TestRevocationEndsAnExchangeButRotationDoesNot(t *testing.T) {
	r := granted(t, secret(value, inBearer))
	exchange, err := r.Prepare(bearer("https://api.test/"))
	require.NoError(t, err)
	assert.Nil(t, exchange.CheckSecrets(t.Context(), r.grant(secret("second", inBearer)).Session))
	without := r.WithSecrets(r.subject, nil)
	defer without.Close()
	assert.Equal(t, "secret-revoked", exchange.CheckSecrets(t.Context(), without).Rule)
	old := secret(value, inBearer)
	old.Secret.ExpireTime = timestamppb.New(time.Unix(1, 0))
	assert.Equal(t, "secret-expired", exchange.CheckSecrets(t.Context(), r.grant(old).Session).Rule)
}

func TestAnotherHostCannotTestGuesses(t *testing.T) {
	_, page := granted(t, secret(value, inBearer)).response(request("GET", "https://other.test/", ""), 200, value)
	assert.Equal(t, value, page)
}

func TestShortBasicCredentialsAreMasked(t *testing.T) {
	req := request("GET", "https://api.test/", "")
	req.SetBasicAuth("me", token)
	_, page := granted(t, secret("pin", inBasic)).response(req, 200, base64.StdEncoding.EncodeToString([]byte("me:pin")))
	assert.Equal(t, "********", page)
}

func TestExpiry(t *testing.T) {
	g := secret(value, inBearer)
	g.Secret.ExpireTime = timestamppb.New(time.Now().Add(100 * time.Millisecond))
	r := granted(t, g)
	if len(r.Bindings(t.Context())) > 0 {
		<-r.changes
	}
	assert.Empty(t, r.Bindings(t.Context()))
	assert.Equal(t, "secret-expired", r.refused(bearer("https://api.test/")).Rule)
}

func TestRateLimit(t *testing.T) {
	g := secret(value, inBearer, inQuery)
	g.Secret.RateLimit = &coppicev1.RateLimit{Uses: 2, Period: durationpb.New(time.Minute)}
	r := granted(t, g)
	r.prepared(request("GET", "https://api.test/", ""))
	r.prepared(bearer("https://api.test/?key=" + token))
	assert.Equal(t, 1, r.uses)
	for code, want := range map[codes.Code]int{codes.ResourceExhausted: 429, codes.NotFound: 403, codes.Unavailable: 503} {
		r.useError = status.Error(code, "no")
		assert.Equal(t, want, r.refused(bearer("https://api.test/")).Status)
	}
}
