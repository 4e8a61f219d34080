package server_test

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/placeholder"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func parse[M proto.Message](t *testing.T, message M, text string) M {
	require.NoError(t, prototext.Unmarshal([]byte(text), message))
	return message
}

func TestTheNearestScopeWinsOnEveryService(t *testing.T) {
	d := newDeployment(t)
	writer, w := d.start(), d.start().watch(subject, "TOKEN", "TOKEN")
	require.Empty(t, w.next())
	for _, text := range []string{`session: "sibling"`, `user: "web"`, `project: "ann"`} {
		writer.set(newSecret("TOKEN", parse(t, &coppicev1.Scope{}, text)), "somebody else's")
	}
	writer.set(newSecret("OTHER", nil), "not granted")

	scopes := []string{``, `project: "web"`, `user: "ann"`, `session: "root"`, `session: "parent"`, `session: "child"`}
	for _, text := range scopes {
		writer.set(newSecret("TOKEN", parse(t, &coppicev1.Scope{}, text)), "value of"+text)
		require.Equal(t, []string{"TOKEN=value of" + text}, w.next())
	}
	require.Empty(t, writer.watch(&credentialsv1.Subject{Organisation: "rival", SessionId: "child"}, "TOKEN").next())
	d.requireNotInRedis("api.test", "value of")

	for i := len(scopes) - 1; i > 0; i-- {
		writer.remove("TOKEN", parse(t, &coppicev1.Scope{}, scopes[i]))
		grants := w.next()
		if len(grants) == 0 { // the vault was slow
			grants = w.next()
		}
		require.Equal(t, []string{"TOKEN=value of" + scopes[i-1]}, grants)
	}
	writer.remove("TOKEN", nil)
	require.Empty(t, w.next())
	d.awaitValueCount(d.vault, 4)
}

func TestARotationCostsOneReadOfTheVaultForAllSessions(t *testing.T) {
	s := newDeployment(t).start()
	s.set(newSecret("TOKEN", nil), "the first")
	var watches []watch
	for i := range 500 {
		watches = append(watches, s.watch(&credentialsv1.Subject{Organisation: org, SessionId: fmt.Sprint(i)}, "TOKEN"))
		require.Equal(t, []string{"TOKEN=the first"}, watches[i].next())
	}
	s.vault.reads.Store(0)
	s.set(newSecret("TOKEN", nil), "the second")
	start := time.Now()
	for _, w := range watches {
		require.Equal(t, []string{"TOKEN=the second"}, w.next())
	}
	t.Log("500 sessions had the new value after", time.Since(start))
	require.EqualValues(t, 1, s.vault.reads.Load())
}

func TestRevokingWorksWithoutTheVaultAndPubSub(t *testing.T) {
	s := newDeployment(t).start()
	s.set(newSecret("A", nil), "value of a")
	s.set(newSecret("B", nil), "value of b")
	w := s.watch(subject, "A", "B")
	require.Len(t, w.next(), 2)

	s.vault.down.Store(true)
	require.NoError(t, s.db.Redis.Do(s.ctx, "ACL", "SETUSER", "default", "-psubscribe").Err())
	require.NoError(t, s.db.Redis.ClientKillByFilter(s.ctx, "TYPE", "pubsub").Err())
	s.remove("A", nil)
	require.Equal(t, []string{"B=value of b"}, w.next())

	bare, err := s.WatchGrants(s.ctx, &credentialsv1.WatchGrantsRequest{Subject: subject, Names: []string{"B"}, WithoutValues: true})
	require.NoError(t, err)
	require.Equal(t, []string{"B="}, watch{t, bare}.next())
}

func TestARevocationIsNotDelayedByASlowRotation(t *testing.T) {
	s := newDeployment(t).start()
	s.set(newSecret("A", nil), "value of a")
	s.set(newSecret("B", nil), "the first")
	w := s.watch(subject, "A", "B")
	require.Len(t, w.next(), 2)

	s.vault.slow.Lock()
	s.set(newSecret("B", nil), "the second")
	s.remove("A", nil)
	require.Equal(t, []string{"B=the first"}, w.next())
	s.vault.slow.Unlock()
	require.Equal(t, []string{"B=the second"}, w.next())
}

func TestAFailedSetChangesNothingAndLeavesNoValue(t *testing.T) {
	s := newDeployment(t).start()
	s.set(newSecret("TOKEN", nil), "the first")
	s.vault.dropsReplies.Store(true)
	_, err := s.SetSecret(s.ctx, &coppicev1.SetSecretRequest{Secret: newSecret("TOKEN", nil), Value: []byte("the second")})
	requireCode(t, codes.Unavailable, err)
	s.awaitValueCount(s.vault, 2)

	jobs := database.OrgKey(org, "secret-chores")
	for _, job := range s.db.Redis.ZRange(s.ctx, jobs, 0, -1).Val() {
		s.db.Redis.ZAdd(s.ctx, jobs, redis.Z{Member: job}) // as if its time had come
	}
	s.awaitValueCount(s.vault, 1)
	require.Equal(t, []string{"TOKEN=the first"}, s.watch(subject, "TOKEN").next())
}

func TestARepeatedRequestIsAppliedOnce(t *testing.T) {
	s := newDeployment(t).start()
	set := &coppicev1.SetSecretRequest{RequestId: "one", Secret: newSecret("TOKEN", nil), Value: []byte("the first")}
	var repeats sync.WaitGroup
	for range 8 {
		repeats.Go(func() {
			_, err := s.SetSecret(s.ctx, set)
			assert.NoError(t, err)
		})
	}
	repeats.Wait()
	remove := &coppicev1.DeleteSecretRequest{RequestId: "two", Name: "TOKEN"}
	_, err := s.DeleteSecret(s.ctx, remove)
	require.NoError(t, err)
	s.set(newSecret("TOKEN", nil), "the second")

	_, err = s.SetSecret(s.ctx, set)
	require.NoError(t, err)
	_, err = s.DeleteSecret(s.ctx, remove)
	require.NoError(t, err)
	require.Equal(t, []string{"TOKEN=the second"}, s.watch(subject, "TOKEN").next())
	require.Len(t, s.drainOutbox(), 3)

	set.Value = []byte("the third")
	_, err = s.SetSecret(s.ctx, set)
	requireCode(t, codes.InvalidArgument, err)
	_, err = s.DeleteSecret(s.ctx, &coppicev1.DeleteSecretRequest{Name: "ABSENT"})
	requireCode(t, codes.NotFound, err)
}

func TestBadSecretsAreRefused(t *testing.T) {
	s := newDeployment(t).start()
	const good, host = "hunter2-hunter2", `bindings {host: "api.test"} `
	for _, c := range []struct{ secret, value, message string }{
		{``, good, "needs a host"},
		{`bindings {host: "*"}`, good, "cannot be bound"},
		{`bindings {host: "192.0.2.1"}`, good, "cannot be bound"},
		{`bindings {host: "0xc0000201"}`, good, "cannot be bound"},
		{`bindings {host: "2001:db8::1"}`, good, "cannot be bound"},
		{`bindings {host: "api.*.test"}`, good, "cannot be bound"},
		{`bindings {host: "https://api.test"}`, good, "cannot be bound"},
		{`bindings {host: "api.test" port: 80}`, good, "only over TLS"},
		{`bindings {host: "*.co.uk"}`, good, "anybody can register"},
		{`bindings {host: "a.test" header: "X-Key: hunter2"}`, good, "name alone"},
		{`bindings {host: "a.test" header: "host"}`, good, "gateway's to set"},
		{`bindings {host: "a.test" basic_auth: false}`, good, "is empty"},
		{`bindings {host: "a.test" methods: "GET POST"}`, good, "not an HTTP method"},
		{`bindings {host: "a.test" paths: "v1"}`, good, "no request would match"},
		{`bindings {host: "a.test" paths: "/v1*"}`, good, "no request would match"},
		{`bindings {host: "a.test" paths: "/a/../b"}`, good, "no request would match"},
		{`bindings {host: "a.test" paths: "/100%"}`, good, "no request would match"},
		{host + `scope {project: ""}`, good, "scope"},
		{host + `expire_time {seconds: 1}`, good, "expired"},
		{host + `rate_limit {uses: 2000000 period {seconds: 1}}`, good, "rate limit"},
		{host + `kind: SECRET_KIND_OAUTH`, good, "secret connect"},
		{host + `kind: SECRET_KIND_TOTP`, good, "not a seed"},
		{host, "hunter2", "too short"},
		{host, good + "\r\nX-Other: 1", "line break"},
		{host, good + " ", "space"},
		{host, placeholder.For("root", "TOKEN"), "placeholder"},
	} {
		_, err := s.SetSecret(s.ctx, &coppicev1.SetSecretRequest{Secret: parse(t, &coppicev1.Secret{}, `name: "TOKEN" `+c.secret), Value: []byte(c.value)})
		require.ErrorContains(t, err, c.message, c.secret)
		requireCode(t, codes.InvalidArgument, err)
		require.NotContains(t, err.Error(), "hunter2")
	}
	s.awaitValueCount(s.vault, 0)
	_, err := s.ListSecrets(rpc.WithOrganisation(t.Context(), "a}b"), &coppicev1.ListSecretsRequest{})
	requireCode(t, codes.InvalidArgument, err)
	_, err = s.ListSecrets(t.Context(), &coppicev1.ListSecretsRequest{})
	requireCode(t, codes.Unauthenticated, err)
}

func TestReservedVariableNamesAreRefused(t *testing.T) {
	s := newDeployment(t).start()
	for _, name := range []string{"PATH", "HOME", "SSL_CERT_FILE"} {
		_, err := s.SetSecret(s.ctx, &coppicev1.SetSecretRequest{Secret: newSecret(name, nil), Value: []byte("the value")})
		require.ErrorContains(t, err, "choose another name", name)
		requireCode(t, codes.InvalidArgument, err)
	}
}

func TestPathsAreNormalisedLikeRequests(t *testing.T) {
	s := newDeployment(t).start()
	secret := parse(t, &coppicev1.Secret{}, `name: "TOKEN" bindings {host: "a.test" paths: ["/g%2fp/*", "/ü %41", "/*"]}`)
	set, err := s.SetSecret(s.ctx, &coppicev1.SetSecretRequest{Secret: secret, Value: []byte("the value")})
	require.NoError(t, err)
	assert.Equal(t, []string{"/g%2Fp/*", "/%C3%BC%20A", "/*"}, set.GetSecret().GetBindings()[0].GetPaths())
}

func TestSecretsAreListedInTheirNormalForm(t *testing.T) {
	s := newDeployment(t).start()
	s.set(parse(t, &coppicev1.Secret{}, `name: "A" scope {} bindings {host: "*.API.Test." methods: "get" paths: ["/", "/*", "/v1/", "/v1/*"]}`), "value of a")
	s.set(parse(t, &coppicev1.Secret{}, `name: "B" kind: SECRET_KIND_TOTP bindings {host: "a.test" form_field: "code"}`), "jbsw y3dp ehpk 3pxp")
	s.set(parse(t, &coppicev1.Secret{}, `name: "C" bindings {host: "a.test" form_field: "key"}`), "two\nlines ")
	require.Equal(t, []string{"B=JBSWY3DPEHPK3PXP", "C=two\nlines "}, s.watch(subject, "C", "B").next())

	var names []string
	for request := (&coppicev1.ListSecretsRequest{PageSize: 2}); ; {
		page, err := s.ListSecrets(s.ctx, request)
		require.NoError(t, err)
		for _, secret := range page.GetSecrets() {
			if names = append(names, secret.GetName()); secret.GetName() == "A" {
				require.NotNil(t, secret.GetUpdateTime())
				secret.UpdateTime = nil
				require.True(t, proto.Equal(secret, parse(t, &coppicev1.Secret{}, `name: "A" kind: SECRET_KIND_STATIC
					bindings {host: "*.api.test" port: 443 methods: "GET" paths: ["/", "/*", "/v1/", "/v1/*"] header: "Authorization"}`)), "%v", secret)
			}
		}
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			break
		}
	}
	require.Equal(t, "A B C", strings.Join(names, " "))
}

func TestARateLimitIsSharedByAllServices(t *testing.T) {
	d := newDeployment(t)
	services := []*service{d.start(), d.start()}
	secret := newSecret("TOKEN", nil)
	secret.RateLimit = &coppicev1.RateLimit{Uses: 10, Period: durationpb.New(time.Hour)}
	services[0].set(secret, "the first")
	use := func(i int) error {
		_, err := services[i%2].UseSecret(d.ctx, &credentialsv1.UseSecretRequest{Organisation: org, Name: "TOKEN"})
		return err
	}
	var allowed atomic.Int32
	var users sync.WaitGroup
	for i := range 40 {
		users.Go(func() {
			if err := use(i); err == nil {
				allowed.Add(1)
			} else {
				assert.Equal(t, codes.ResourceExhausted, status.Code(err))
			}
		})
	}
	users.Wait()
	require.EqualValues(t, 10, allowed.Load())

	services[0].set(secret, "the second")
	require.ErrorContains(t, use(0), "10 times in 1h")
	secret.RateLimit.Period = durationpb.New(time.Second)
	services[0].set(secret, "the third")
	require.Eventually(t, func() bool { return use(0) == nil }, timeout, 50*time.Millisecond)
}
