package ids

import "fmt"

// Tick returns the id of the snapshot that a sandbox's tick takes. The node and the scheduler
// each derive it, so a node cannot report a tick under the id of another snapshot.
func Tick(sessionID string, generation, sequence uint64) string {
	return Snapshot.For(fmt.Sprintf("tick %s %d %d", sessionID, generation, sequence))
}
