// The vault plugin "aws" keeps secrets in AWS Secrets Manager, and wraps data keys
// with AWS KMS.
package main

import "github.com/coppice/coppice/plugins/vault"

func main() {
	vault.Serve(&awsVault{})
}
