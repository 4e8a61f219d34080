// Package trust makes the programs in a sandbox trust the gateway's certificate authority, which
// issues the certificates of all hosts that they reach over inspected TLS.
package trust

import (
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"

	"github.com/coppice/coppice/guest/internal/etc"
)

const (
	// anchor is where update-ca-certificates finds the certificate when it rebuilds the bundle.
	anchor = "/usr/local/share/ca-certificates/coppice.crt"
	// bundle is the system's roots on Debian, Ubuntu, Alpine and Arch.
	bundle = "/etc/ssl/certs/ca-certificates.crt"
)

// otherBundles are the system's roots on Fedora and SUSE, and otherAnchors are where they and Arch
// find certificates when they rebuild them.
var (
	otherBundles = []string{"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}
	otherAnchors = []string{"/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors", "/etc/ca-certificates/trust-source/anchors"}
)

// Install adds a certificate to the files that AddTo's variables name, once.
func Install(certificatePEM []byte) error {
	return errors.Join(etc.Append(anchor, certificatePEM), etc.Append(bundle, certificatePEM))
}

// Spread adds an installed certificate to every other store that programs read, and makes the
// variables reach programs that do not inherit them. env is the session's.
func Spread(certificatePEM []byte, env map[string]string) error {
	certificate, _ := pem.Decode(certificatePEM)
	if certificate == nil {
		return errors.New("the certificate is not PEM")
	}
	err := errors.Join(addToBrowsers(browserPolicies, certificate.Bytes), addToJava(certificate.Bytes, env["JAVA_HOME"]), publishVariables(env))
	for _, path := range otherBundles {
		if exists(path) {
			err = errors.Join(err, etc.Append(path, certificatePEM))
		}
	}
	for _, dir := range otherAnchors {
		if exists(dir) {
			err = errors.Join(err, etc.Append(filepath.Join(dir, filepath.Base(anchor)), certificatePEM))
		}
	}
	return err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
