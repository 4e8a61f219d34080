package server_test

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func withProvider(t *testing.T) (*deployment, *testbed.OAuthProvider, *coppicev1.OAuthClient) {
	d, p := newDeployment(t), testbed.OAuth(t)
	d.settings.Gateway.Resolve, d.settings.Gateway.CAFiles = []string{p.Resolve}, []string{p.CAFile}
	return d, p, &coppicev1.OAuthClient{
		AuthorizationUrl: p.AuthURL, TokenUrl: p.TokenURL, ClientId: p.ClientID, ClientSecret: p.ClientSecret, RedirectUrl: "http://127.0.0.1:1/back",
	}
}

// signIn starts a sign-in and plays the browser, up to the redirect.
func (s *service) signIn(p *testbed.OAuthProvider, client *coppicev1.OAuthClient) *coppicev1.FinishSignInRequest {
	request := &coppicev1.StartSignInRequest{RequestId: rand.Text(), Secret: newSecret("TOKEN", nil), Client: client}
	begun, err := s.StartSignIn(s.ctx, request)
	require.NoError(s, err)
	again, err := s.StartSignIn(s.ctx, request)
	require.NoError(s, err)
	require.Equal(s, begun.GetUrl(), again.GetUrl())

	browser := p.Client()
	browser.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	response, err := browser.Get(begun.GetUrl())
	require.NoError(s, err)
	defer response.Body.Close()
	back, err := response.Location()
	require.NoError(s, err)
	return &coppicev1.FinishSignInRequest{State: back.Query().Get("state"), Code: back.Query().Get("code")}
}

// awaitToken waits for the provider's token of that number, or a later one.
func (w watch) awaitToken(number int) {
	for got := 0; got < number; {
		response, err := w.Recv()
		require.NoError(w, err)
		require.Empty(w, response.GetGrants()[0].GetSecret().GetProblem())
		_, err = fmt.Sscanf(string(response.GetGrants()[0].GetValue()), "access-token-%d", &got)
		require.NoError(w, err)
	}
}

func TestSeveralServicesSpendEachRefreshTokenOnce(t *testing.T) {
	d, p, client := withProvider(t)
	first, second, third := d.start(), d.start(), d.start()
	finish := first.signIn(p, client)
	require.Empty(t, first.watch(subject, "TOKEN").next())
	_, err := second.FinishSignIn(rpc.WithOrganisation(t.Context(), "rival"), finish)
	requireCode(t, codes.NotFound, err)
	for range 2 {
		done, err := second.FinishSignIn(d.ctx, finish)
		require.NoError(t, err)
		require.Equal(t, coppicev1.SecretKind_SECRET_KIND_OAUTH, done.GetSecret().GetKind())
	}
	w := third.watch(subject, "TOKEN")
	w.awaitToken(4)
	d.requireNotInRedis("api.test", "access-token", "refresh-token", p.ClientSecret)

	var problem string
	for p.Revoke(); problem == ""; p.Revoke() {
		response, err := w.Recv()
		require.NoError(t, err)
		problem = response.GetGrants()[0].GetSecret().GetProblem()
	}
	require.Contains(t, problem, "sign in again")
	require.NotContains(t, problem, "refresh-token")
	third.remove("TOKEN", nil)
	d.awaitValueCount(d.vault, 0)
}

func TestARefreshTokenOutlivesFaults(t *testing.T) {
	d, p, client := withProvider(t)
	s := d.start()
	_, err := s.FinishSignIn(d.ctx, s.signIn(p, client))
	require.NoError(t, err)
	awaitRefusal := func() {
		d.vault.refusals.Store(0)
		require.Eventually(t, func() bool { return d.vault.refusals.Load() > 0 }, timeout, 10*time.Millisecond)
	}

	t.Log("the vault refuses new tokens for a while")
	d.vault.readOnly.Store(true)
	awaitRefusal()
	d.vault.readOnly.Store(false)
	s.watch(subject, "TOKEN").awaitToken(p.Issued() + 1)

	t.Log("the service ends between the vault and Redis")
	d.vault.dropsReplies.Store(true)
	awaitRefusal()
	s.stop()
	d.vault.dropsReplies.Store(false)

	t.Log("the vault changes")
	old := d.vault
	d.vault = newVault(t)
	s = d.start(old)
	_, err = s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
	require.NoError(t, err)
	s.stop()
	d.start().watch(subject, "TOKEN").awaitToken(p.Issued() + 1)
}

func TestARefreshTokenOutlivesAStopWhileTheVaultRefusesIt(t *testing.T) {
	d, p, client := withProvider(t)
	s := d.start()
	_, err := s.FinishSignIn(d.ctx, s.signIn(p, client))
	require.NoError(t, err)
	d.vault.readOnly.Store(true)
	require.Eventually(t, func() bool { return d.vault.refusals.Load() > 0 }, timeout, 10*time.Millisecond)
	s.stop()
	d.requireNotInRedis("unsaved-tokens", "access-token", "refresh-token", p.ClientSecret)

	d.vault.readOnly.Store(false)
	s = d.start()
	s.watch(subject, "TOKEN").awaitToken(p.Issued() + 1)
	s.stop()
	require.Zero(t, d.db.Redis.Exists(d.ctx, database.OrgKey(org, "unsaved-tokens")).Val())
}

func TestMovingBackToAnOldVaultKeepsTheNewestTokens(t *testing.T) {
	d, p, client := withProvider(t)
	s := d.start()
	_, err := s.FinishSignIn(d.ctx, s.signIn(p, client))
	require.NoError(t, err)
	s.stop()
	first, second := d.vault, newVault(t)
	for _, move := range [][2]*faultyVault{{first, second}, {second, first}} {
		// With no refresh meanwhile, it is the migration that must bring the tokens.
		p.Unavailable.Store(true)
		d.vault = move[1]
		s = d.start(move[0])
		_, err = s.MigrateVault(d.ctx, &coppicev1.MigrateVaultRequest{})
		require.NoError(t, err)
		s.stop()

		p.Unavailable.Store(false)
		s = d.start()
		issued := p.Issued()
		require.Eventually(t, func() bool { return p.Issued() > issued }, timeout, 10*time.Millisecond)
		s.stop()
	}
}

func TestSignInRefusesUnsafeTokenURLs(t *testing.T) {
	d, p, client := withProvider(t)
	s := d.start()
	for tokenURL, message := range map[string]string{
		// The provider's own loopback address, which the operator has not listed.
		p.URL + "/token": "gateway.allow_networks",
		strings.Replace(p.TokenURL, "/token", "/moved", 1): "status 307",
	} {
		client.TokenUrl = tokenURL
		_, err := s.FinishSignIn(d.ctx, s.signIn(p, client))
		require.ErrorContains(t, err, message)
	}
	client.TokenUrl, client.ClientSecret = p.TokenURL, "mistyped-secret"
	_, err := s.FinishSignIn(d.ctx, s.signIn(p, client))
	require.ErrorContains(t, err, "invalid_client")
	require.NotContains(t, err.Error(), "mistyped")
	require.Zero(t, p.Issued())

	client.TokenUrl = strings.Replace(p.TokenURL, "https", "http", 1)
	_, err = s.StartSignIn(d.ctx, &coppicev1.StartSignInRequest{Secret: newSecret("TOKEN", nil), Client: client})
	requireCode(t, codes.InvalidArgument, err)
}
