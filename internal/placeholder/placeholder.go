// Package placeholder names the worthless tokens that guests get for secrets.
package placeholder

import (
	"crypto/sha256"
	"fmt"
)

// Prefix begins every placeholder.
const Prefix = "coppice_"

// For is the placeholder of a secret in a line of forks. It is no secret itself:
// authority comes from the grants of the session that sends it. Suspended sessions
// hold it in memory, so it can never change.
func For(lineageID, name string) string {
	sum := sha256.Sum256([]byte(lineageID + "/" + name))
	return fmt.Sprintf("%s%x", Prefix, sum[:16])
}
