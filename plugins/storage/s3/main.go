// The storage plugin "s3" keeps objects in a bucket of Amazon S3, or of a store that
// speaks its protocol and honours conditional writes.
package main

import "github.com/coppice/coppice/plugins/storage"

func main() {
	storage.Serve(&store{})
}
