package trust

import (
	"encoding/json"
	"errors"
	"path/filepath"

	"github.com/coppice/coppice/guest/internal/etc"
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

func addToBrowsers(policyDirs []string, certificate []byte) error {
	policy, err := json.Marshal(map[string][][]byte{"CACertificates": {certificate}})
	for _, dir := range policyDirs {
		err = errors.Join(err, etc.Replace(filepath.Join(dir, "coppice.json"), policy, 0o644))
	}
	return err
}
