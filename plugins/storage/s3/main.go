// The storage plugin "s3" keeps objects in a bucket of Amazon S3, or of a store that
// speaks its protocol and honours conditional writes.
package main

import (
	"runtime/debug"

	"github.com/coppice/coppice/plugins/storage"
)

// memoryLimit makes the garbage collector free finished uploads' buffers promptly.
const memoryLimit = spoolMemory + 32<<20

func main() {
	debug.SetMemoryLimit(memoryLimit)
	storage.Serve(&store{})
}
