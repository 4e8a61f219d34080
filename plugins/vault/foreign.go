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
	// maxForeignReply is much larger than any response about a key.
	maxForeignReply = 1 << 20
	foreignTimeout  = 30 * time.Second
)

// Foreign is the setting `foreign`. The host sets it when the plugin's server was chosen by an
// organisation and not by the operator. The plugin must then connect only through Client, and read
// nothing from files or the environment.
type Foreign struct {
	// Socket is the Unix socket of the host's proxy. The plugin sends HOST:PORT on a line, and gets
	// one byte back once it is connected.
	Socket string `json:"socket"`
	// CAPEM holds certificates to trust.
	CAPEM string `json:"ca_pem"`
	// SystemRoots trusts the system's certificates too.
	SystemRoots bool `json:"system_roots"`
}

// Client returns an HTTP client that limits the size of responses, and does not follow redirects.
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
		Transport: limitedTransport{&http.Transport{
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

type limitedTransport struct{ http.RoundTripper }

func (b limitedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := b.RoundTripper.RoundTrip(request)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxForeignReply)
	}
	return response, err
}
