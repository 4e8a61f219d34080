// The vault plugin "local" keeps secrets and keys in files, encrypted under a
// master key that is a file too.
package main

import "github.com/coppice/coppice/plugins/vault"

func main() {
	vault.Serve(&fileVault{})
}
