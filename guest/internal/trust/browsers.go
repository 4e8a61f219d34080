package trust

import (
	"encoding/json"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
)

// browserPolicies are the policy directories of Chromium, Chrome, Chrome for Testing and Edge.
// These browsers ignore the system's roots. A policy applies to every user and profile, even if the
// browser is installed later.
var browserPolicies = []string{
	"/etc/chromium/policies/managed",
	"/etc/opt/chrome/policies/managed",
	"/etc/opt/chrome_for_testing/policies/managed",
	"/etc/opt/edge/policies/managed",
}

func addToBrowsers(policyDirs []string, certificatePEM []byte) error {
	certificate, _ := pem.Decode(certificatePEM)
	if certificate == nil {
		return errors.New("the certificate is not PEM")
	}
	policy, err := json.Marshal(map[string][][]byte{"CACertificates": {certificate.Bytes}})
	for _, dir := range policyDirs {
		err = errors.Join(err, replace(filepath.Join(dir, "coppice.json"), policy))
	}
	return err
}

// replace removes the old file without opening it, since it may be a named pipe.
func replace(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	_ = os.Remove(path)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Close())
}
