// Package oauth is a client of OAuth 2 providers. Users choose the provider, so errors never quote its
// responses, which might contain a token.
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
	// assumedLife is the lifetime of an access token whose provider does not state one.
	assumedLife = time.Hour
	minLife     = 2 * time.Second
)

// errorCodes are those of RFC 6749, section 5.2.
var errorCodes = []string{"invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "unsupported_grant_type", "invalid_scope"}

// Providers calls providers' token endpoints.
type Providers struct{ client *http.Client }

// NewProviders returns a client that can reach only the addresses that the gateway allows.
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
			// If a reused connection failed, we could not tell whether the refresh token had been spent.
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

// SignInURL returns the URL at which the user signs in.
func SignInURL(initial *credentialsv1.OAuthState, state string) string {
	return configOf(initial.GetClient()).AuthCodeURL(state, oauth2.S256ChallengeOption(initial.GetVerifier()))
}

// Exchange turns a code into tokens.
func (p Providers) Exchange(ctx context.Context, initial *credentialsv1.OAuthState, code string) (*credentialsv1.SecretValue, error) {
	token, err := configOf(initial.GetClient()).Exchange(p.withClient(ctx), code, oauth2.VerifierOption(initial.GetVerifier()))
	return toValue(initial.GetClient(), token, err)
}

// Refresh gets new tokens. PermissionDenied means that the user must sign in again.
func (p Providers) Refresh(ctx context.Context, old *credentialsv1.OAuthState) (*credentialsv1.SecretValue, error) {
	token, err := configOf(old.GetClient()).TokenSource(p.withClient(ctx), &oauth2.Token{RefreshToken: old.GetRefreshToken()}).Token()
	return toValue(old.GetClient(), token, err)
}

func (p Providers) withClient(ctx context.Context) context.Context {
	return context.WithValue(ctx, oauth2.HTTPClient, p.client)
}

// toValue schedules the refresh for half of the token's lifetime, which leaves time for retries.
func toValue(client *coppicev1.OAuthClient, token *oauth2.Token, err error) (*credentialsv1.SecretValue, error) {
	if err != nil {
		return nil, describeError(err)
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

func describeError(err error) error {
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
