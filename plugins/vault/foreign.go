package vault

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"
)

const (
	// maxForeignReply is far more than any answer about a key.
	maxForeignReply = 1 << 20
	foreignTimeout  = 30 * time.Second
)

// Foreign is the setting `foreign`, which the host gives a plugin whose server an
// organisation has named. The plugin must then use only Client, and take nothing from
// files or the environment.
type Foreign struct {
	// Socket is the Unix socket through which the host dials for the plugin. It takes
	// HOST:PORT on a line, and answers with one byte once it is connected.
	Socket string `json:"socket"`
	// CAPEM holds certificates to trust.
	CAPEM string `json:"ca_pem"`
	// SystemRoots trusts the system's certificates too.
	SystemRoots bool `json:"system_roots"`
}

// Client returns an HTTP client that bounds answers, and leaves redirects to its caller.
func (f *Foreign) Client() (*http.Client, error) {
	roots := x509.NewCertPool()
	if f.SystemRoots {
		var err error
		if roots, err = x509.SystemCertPool(); err != nil {
			return nil, err
		}
	}
	roots.AppendCertsFromPEM([]byte(f.CAPEM))
	return &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: bounded{&http.Transport{
			DialContext: f.dial, TLSClientConfig: &tls.Config{RootCAs: roots}, TLSHandshakeTimeout: foreignTimeout,
			MaxResponseHeaderBytes: maxForeignReply, DisableKeepAlives: true,
		}},
	}, nil
}

func (f *Foreign) dial(ctx context.Context, _, hostPort string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", f.Socket)
	if err != nil {
		return nil, err
	}
	if _, err = fmt.Fprintln(conn, hostPort); err == nil {
		_, err = io.ReadFull(conn, make([]byte, 1))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("the host could not connect to %s", hostPort), conn.Close())
	}
	return conn, nil
}

type bounded struct{ http.RoundTripper }

func (b bounded) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := b.RoundTripper.RoundTrip(request)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxForeignReply)
	}
	return response, err
}
