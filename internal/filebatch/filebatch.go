// Package filebatch holds the limits of one WriteFiles call, for its callers and its server.
package filebatch

import coppicev1 "github.com/coppice/coppice/proto/coppice/v1"

// The limits of a batch.
const (
	MaxFiles = 1000
	MaxBytes = 1 << 20
)

// Size is what files count towards MaxBytes.
func Size(files ...*coppicev1.FileContent) (bytes int) {
	for _, file := range files {
		bytes += len(file.GetPath()) + len(file.GetData())
	}
	return bytes
}
