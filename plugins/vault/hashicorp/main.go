// The vault plugin "hashicorp" keeps secrets in the KV v2 engine of HashiCorp
// Vault or OpenBao, and wraps data keys with the Transit engine.
package main

import "github.com/coppice/coppice/plugins/vault"

func main() {
	vault.Serve(&hashicorpVault{})
}
