// Package trust makes the programs in a sandbox trust the gateway's certificate authority, which
// issues the certificates of all hosts that they reach over inspected TLS.
package trust

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// anchor is where update-ca-certificates finds the certificate when it rebuilds the bundle.
	anchor = "/usr/local/share/ca-certificates/coppice.crt"
	// bundle is the system's roots on Debian, Ubuntu, Alpine and Arch.
	bundle    = "/etc/ssl/certs/ca-certificates.crt"
	maxBundle = 16 << 20
)

// otherBundles are the system's roots on other distributions.
var otherBundles = []string{"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}

// Env makes programs that bundle their own roots use the system's.
var Env = map[string]string{
	"SSL_CERT_FILE":                    bundle,
	"REQUESTS_CA_BUNDLE":               bundle,
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": bundle,
	"NODE_EXTRA_CA_CERTS":              anchor,
	"DENO_CERT":                        anchor,
}

// Install adds a certificate to the roots of the system and of browsers, once.
func Install(certificatePEM []byte) error {
	err := errors.Join(add(anchor, certificatePEM), add(bundle, certificatePEM), addToBrowsers(browserPolicies, certificatePEM))
	for _, path := range otherBundles {
		if _, absent := os.Stat(path); absent == nil {
			err = errors.Join(err, add(path, certificatePEM))
		}
	}
	return err
}

func add(path string, certificatePEM []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	// The guest may have put a pipe there, which must not hang the daemon.
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND|unix.O_NONBLOCK|unix.O_NOCTTY, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxBundle {
		return errors.Join(err, &fs.PathError{Op: "add a certificate to", Path: path, Err: unix.EINVAL})
	}
	roots, err := io.ReadAll(io.LimitReader(file, maxBundle))
	if err != nil || bytes.Contains(roots, certificatePEM) {
		return err
	}
	if len(roots) > 0 && !bytes.HasSuffix(roots, []byte("\n")) {
		certificatePEM = append([]byte("\n"), certificatePEM...)
	}
	_, err = file.Write(certificatePEM)
	return err
}
