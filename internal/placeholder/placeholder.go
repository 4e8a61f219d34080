// Package placeholder derives the dummy tokens that guests get in place of secrets.
package placeholder

import (
	"crypto/sha256"
	"fmt"
)

// Prefix begins every placeholder.
const Prefix = "coppice_"

// For returns the placeholder of a secret, which is the same for a session and its forks. A
// placeholder is not secret: access depends on the grants of the session that sends it. The
// derivation can never change, because suspended sessions hold placeholders in memory.
func For(lineageID, name string) string {
	sum := sha256.Sum256([]byte(lineageID + "/" + name))
	return fmt.Sprintf("%s%x", Prefix, sum[:16])
}
