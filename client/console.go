package client

import (
	"context"
	"net/url"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// ConsoleURL is where the edge serves the web console.
func (c *Client) ConsoleURL() (*url.URL, error) {
	edge, err := url.Parse(c.config.EdgeURL)
	if err != nil || edge.Host == "" {
		return nil, errNoEdge
	}
	return &url.URL{Scheme: edge.Scheme, Host: "console." + edge.Host, Path: "/"}, nil
}

// ConsoleLink makes a link that signs in to the console once, with the caller's rights.
func (c *Client) ConsoleLink(ctx context.Context) (string, error) {
	link, err := c.ConsoleURL()
	if err != nil {
		return "", err
	}
	login, err := c.Keys.CreateLogin(ctx, &coppicev1.CreateLoginRequest{})
	if err != nil {
		return "", err
	}
	// Browsers do not send the fragment, so no proxy can log the code.
	link.Fragment = "/sign-in?code=" + login.GetCode()
	return link.String(), nil
}
