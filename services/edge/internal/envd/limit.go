package envd

import (
	"fmt"

	"google.golang.org/protobuf/proto"
)

// limit bounds what the edge collects for one response. A guest's list may be endless, and each
// entry may take megabytes.
type limit struct{ entries, bytes int }

var (
	listingLimit = limit{entries: 100_000, bytes: 32 << 20}
	// unpolledLimit applies to the changes that a watch holds between polls.
	unpolledLimit = limit{entries: 10_000, bytes: 4 << 20}
)

func (l limit) String() string { return fmt.Sprintf("%d entries or %d MiB", l.entries, l.bytes>>20) }

// partBytes is the approximate memory overhead of one argument or attribute.
const partBytes = 32

// counter counts entries and bytes against a limit.
type counter struct {
	limit          limit
	entries, bytes int
}

// add counts an entry with the given number of arguments or attributes, and reports whether the
// total is within the limit.
func (t *counter) add(entry proto.Message, parts int) bool {
	t.entries, t.bytes = t.entries+1, t.bytes+proto.Size(entry)+parts*partBytes
	return t.entries <= t.limit.entries && t.bytes <= t.limit.bytes
}
