package envd

import (
	"fmt"

	"google.golang.org/protobuf/proto"
)

// limit bounds what the edge gathers for one answer. A guest's lists need have no end,
// and each of their entries may take megabytes.
type limit struct{ entries, bytes int }

var (
	listing = limit{entries: 100_000, bytes: 32 << 20}
	// unpolled is for a watch's changes.
	unpolled = limit{entries: 10_000, bytes: 4 << 20}
)

func (l limit) String() string { return fmt.Sprintf("%d entries or %d MiB", l.entries, l.bytes>>20) }

// partBytes is about what an argument or an attribute takes in memory, beyond its encoding.
const partBytes = 32

// tally counts towards a limit.
type tally struct {
	limit          limit
	entries, bytes int
}

// add counts an entry with so many parts, and reports whether it is within the limit.
func (t *tally) add(entry proto.Message, parts int) bool {
	t.entries, t.bytes = t.entries+1, t.bytes+proto.Size(entry)+parts*partBytes
	return t.entries <= t.limit.entries && t.bytes <= t.limit.bytes
}
