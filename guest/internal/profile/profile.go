// Package profile makes login shells keep the PATH that their command was given. The /etc/profile of
// Debian and Alpine would replace it.
package profile

import (
	_ "embed"

	"github.com/coppice/coppice/guest/internal/etc"
)

// PathVariable holds a copy of each command's PATH, which the script restores.
const PathVariable = "COPPICE_PATH"

//go:embed path.sh
var script []byte

// Install adds the script, under a name that runs it before those that add to PATH.
func Install() error { return etc.Replace("/etc/profile.d/00-coppice-path.sh", script, 0o644) }
