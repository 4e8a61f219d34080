package secret

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"time"

	"github.com/pkg/browser"
	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// signInTimeout is how long the server keeps a sign-in open.
const signInTimeout = 15 * time.Minute

func connectCommand() *cobra.Command {
	var out output.Format
	var hasSecret, noBrowser bool
	app := &coppicev1.OAuthClient{}
	cmd := &cobra.Command{Use: "connect NAME", Short: "Make a secret by signing in with OAuth 2 in your browser", Args: command.Args(1, 1)}
	flags := cmd.Flags()
	flags.StringVar(&app.AuthorizationUrl, "auth-url", "", "the provider's authorisation `URL`")
	flags.StringVar(&app.TokenUrl, "token-url", "", "the provider's token `URL`")
	flags.StringVar(&app.ClientId, "client-id", "", "the `id` of your application at the provider")
	flags.BoolVar(&hasSecret, "client-secret-stdin", false, "read the application's secret from standard input")
	flags.StringArrayVar(&app.Scopes, "oauth-scope", nil, "`access` to ask the provider for (repeatable)")
	flags.StringVar(&app.RedirectUrl, "redirect-url", "http://127.0.0.1:0/callback", "the loopback `URL` to listen on, where port 0 is any")
	flags.BoolVar(&noBrowser, "no-browser", false, "only print the link")
	settings := addSecretFlags(cmd)
	for _, name := range []string{"auth-url", "token-url", "client-id"} {
		cobra.CheckErr(cmd.MarkFlagRequired(name))
	}
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
		secret, err := settings.secret(args[0])
		if err != nil {
			return err
		}
		if hasSecret {
			value, err := input.ReadSecret(ctx, "Client secret")
			if err != nil {
				return err
			}
			app.ClientSecret = string(value)
		}
		if secret, err = signIn(ctx, c, &coppicev1.StartSignInRequest{Secret: secret, Client: app}, !noBrowser); err != nil {
			return err
		}
		output.Warn("%s is connected", secret.GetName())
		return out.ShowChange(secret)
	})
	return out.AddFlags(cmd)
}

func signIn(ctx context.Context, c *client.Client, request *coppicev1.StartSignInRequest, openBrowser bool) (*coppicev1.Secret, error) {
	listener, err := listenForRedirect(request.GetClient())
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	begun, err := command.Call(ctx, "starting to sign in", c.Secrets.StartSignIn, request)
	if err != nil {
		return nil, err
	}
	output.Warn("open this link to sign in:\n%s", begun.GetUrl())
	if openBrowser {
		browser.Stdout = os.Stderr
		// If no browser opens, the user can still follow the printed link.
		go func() { _ = browser.OpenURL(begun.GetUrl()) }()
	}
	code, err := awaitCode(ctx, listener, begun.GetState())
	if err != nil {
		return nil, err
	}
	response, err := command.Call(ctx, "signing in", c.Secrets.FinishSignIn, &coppicev1.FinishSignInRequest{State: begun.GetState(), Code: code})
	return response.GetSecret(), err
}

// listenForRedirect listens at the application's redirect URL, and writes the actual port into
// that URL.
func listenForRedirect(app *coppicev1.OAuthClient) (net.Listener, error) {
	redirect, err := url.Parse(app.GetRedirectUrl())
	if err != nil || redirect.Scheme != "http" || redirect.Port() == "" ||
		redirect.Hostname() != "localhost" && !net.ParseIP(redirect.Hostname()).IsLoopback() {
		return nil, errors.New("--redirect-url must be on this machine, such as http://127.0.0.1:8765/callback")
	}
	listener, err := net.Listen("tcp", redirect.Host)
	if err != nil {
		return nil, fmt.Errorf("--redirect-url: %w", err)
	}
	redirect.Host = net.JoinHostPort(redirect.Hostname(), fmt.Sprint(listener.Addr().(*net.TCPAddr).Port))
	app.RedirectUrl = redirect.String()
	return listener, nil
}

// awaitCode waits for the redirect that carries state. It ignores other requests, because any
// web page can make the browser send one.
func awaitCode(ctx context.Context, listener net.Listener, state string) (string, error) {
	answers := make(chan url.Values, 1)
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("state") != state {
			http.Error(w, "This is not the sign-in that Coppice is waiting for.", http.StatusBadRequest)
			return
		}
		fmt.Fprintln(w, "You can close this page. The terminal says how signing in went.")
		select {
		case answers <- r.URL.Query():
		default:
		}
	})}
	go func() { _ = server.Serve(listener) }()
	defer func() {
		// Browsers open spare connections, which are not worth waiting long for.
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_ = server.Shutdown(ctx)
	}()

	select {
	case answer := <-answers:
		if answer.Get("code") == "" {
			return "", fmt.Errorf("the provider did not sign you in: %.100s %.300s", answer.Get("error"), answer.Get("error_description"))
		}
		return answer.Get("code"), nil
	case <-time.After(signInTimeout):
		return "", fmt.Errorf("nobody signed in within %v: run the command again", signInTimeout)
	}
}
