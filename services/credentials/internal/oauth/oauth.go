// Package oauth talks to OAuth 2 providers. Users name them, so nothing that one
// answers is repeated in an error: it might be a token.
package oauth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"golang.org/x/oauth2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/upstream"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	timeout = 30 * time.Second
	// assumedLife is that of an access token whose provider does not say.
	assumedLife = time.Hour
	minLife     = 2 * time.Second
)

// errorCodes are those of RFC 6749, section 5.2.
var errorCodes = []string{"invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "unsupported_grant_type", "invalid_scope"}

// Providers reaches token endpoints.
type Providers struct{ client *http.Client }

// NewProviders reaches only the addresses that the gateway would.
func NewProviders(settings config.Gateway) (Providers, error) {
	dialer, err := upstream.NewDialer(settings)
	if err != nil {
		return Providers{}, err
	}
	return Providers{client: &http.Client{
		Timeout: timeout,
		// A redirect would take the form, with its secrets, to another host.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			DialContext:     dialer.DialContext,
			TLSClientConfig: &tls.Config{RootCAs: dialer.Roots},
			// On a stale connection, nobody could tell whether a token had been spent.
			DisableKeepAlives: true,
		},
	}}, nil
}

// Check refuses a client whose addresses could leak a code or a token.
func Check(client *coppicev1.OAuthClient) error {
	for _, address := range []struct {
		name, text string
		// The browser's addresses may be on the person's own machine.
		forBrowser bool
	}{{"authorisation", client.GetAuthorizationUrl(), true}, {"token", client.GetTokenUrl(), false}, {"redirect", client.GetRedirectUrl(), true}} {
		u, err := url.Parse(address.text)
		if err != nil || u.Hostname() == "" || u.User != nil || u.Fragment != "" ||
			u.Scheme != "https" && (u.Scheme != "http" || !address.forBrowser || !isLoopback(u.Hostname())) {
			return status.Errorf(codes.InvalidArgument, "the %s URL must be https://HOST/PATH, with no user or fragment", address.name)
		}
	}
	return nil
}

func isLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || host == "localhost"
}

func configOf(client *coppicev1.OAuthClient) *oauth2.Config {
	c := &oauth2.Config{
		ClientID: client.GetClientId(), ClientSecret: client.GetClientSecret(),
		Scopes: client.GetScopes(), RedirectURL: client.GetRedirectUrl(),
		Endpoint: oauth2.Endpoint{AuthURL: client.GetAuthorizationUrl(), TokenURL: client.GetTokenUrl()},
	}
	if c.ClientSecret == "" {
		c.Endpoint.AuthStyle = oauth2.AuthStyleInParams
	}
	return c
}

// Link is where the person signs in.
func Link(begun *credentialsv1.OAuthState, state string) string {
	return configOf(begun.GetClient()).AuthCodeURL(state, oauth2.S256ChallengeOption(begun.GetVerifier()))
}

// Exchange turns a code into tokens.
func (p Providers) Exchange(ctx context.Context, begun *credentialsv1.OAuthState, code string) (*credentialsv1.SecretValue, error) {
	token, err := configOf(begun.GetClient()).Exchange(p.using(ctx), code, oauth2.VerifierOption(begun.GetVerifier()))
	return keep(begun.GetClient(), token, err)
}

// Refresh gets new tokens. PermissionDenied means that it never will again.
func (p Providers) Refresh(ctx context.Context, old *credentialsv1.OAuthState) (*credentialsv1.SecretValue, error) {
	token, err := configOf(old.GetClient()).TokenSource(p.using(ctx), &oauth2.Token{RefreshToken: old.GetRefreshToken()}).Token()
	return keep(old.GetClient(), token, err)
}

func (p Providers) using(ctx context.Context) context.Context {
	return context.WithValue(ctx, oauth2.HTTPClient, p.client)
}

// keep plans the refresh for half a token's life, which leaves time to try again.
func keep(client *coppicev1.OAuthClient, token *oauth2.Token, err error) (*credentialsv1.SecretValue, error) {
	if err != nil {
		return nil, explain(err)
	}
	state, life := &credentialsv1.OAuthState{Client: client, RefreshToken: token.RefreshToken}, assumedLife
	if !token.Expiry.IsZero() {
		state.ExpireTime, life = timestamppb.New(token.Expiry), max(time.Until(token.Expiry), minLife)
	}
	if token.RefreshToken != "" {
		state.RefreshTime = timestamppb.New(time.Now().Add(life / 2))
	}
	return &credentialsv1.SecretValue{Value: []byte(token.AccessToken), Oauth: state}, nil
}

func explain(err error) error {
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		answer := fmt.Sprint("status ", refusal.Response.StatusCode)
		if slices.Contains(errorCodes, refusal.ErrorCode) {
			answer = refusal.ErrorCode
		}
		if answer == "invalid_grant" {
			return status.Error(codes.PermissionDenied, "the provider answered invalid_grant: sign in again with `coppice secret connect`")
		}
		return status.Errorf(codes.FailedPrecondition, "the provider refused with %s: check the token URL and the client's id and secret", answer)
	}
	if errors.As(err, new(*url.Error)) {
		return status.Error(codes.FailedPrecondition, "the token URL's host cannot be reached: "+upstream.DescribeError(err))
	}
	return status.Error(codes.FailedPrecondition, "the provider's answer holds no token: check the token URL")
}
