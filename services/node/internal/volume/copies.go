package volume

import (
	"os"
	"strings"
	"time"
)

// Copy is a snapshot that storage has too, so that the node can do without it.
type Copy struct {
	SessionID, SnapshotID string
	Used                  time.Time
}

func (v *Volume) copyMark(sessionID, id string) string { return v.path("copies", sessionID+"."+id) }

// MarkCopy notes that a snapshot is a copy, and was used just now.
func (v *Volume) MarkCopy(sessionID, id string) error {
	if err := os.WriteFile(v.copyMark(sessionID, id), nil, 0o600); err != nil {
		return err
	}
	return v.TouchCopy(sessionID, id)
}

// TouchCopy notes a use of a snapshot. It fails for one that is no copy.
func (v *Volume) TouchCopy(sessionID, id string) error {
	return os.Chtimes(v.copyMark(sessionID, id), time.Time{}, time.Now())
}

// Copy reports whether a snapshot is a copy.
func (v *Volume) Copy(sessionID, id string) (Copy, bool) {
	info, err := os.Stat(v.copyMark(sessionID, id))
	if err != nil {
		return Copy{}, false
	}
	return Copy{sessionID, id, info.ModTime()}, true
}

// Copies lists the copies. Some may have been deleted since they were marked.
func (v *Volume) Copies() (copies []Copy, err error) {
	marks, err := names(v.path("copies"))
	for _, mark := range marks {
		sessionID, id, _ := strings.Cut(mark, ".")
		if c, ok := v.Copy(sessionID, id); ok && id != "" {
			copies = append(copies, c)
		}
	}
	return copies, err
}

// RemoveCopy removes a copy and its mark.
func (v *Volume) RemoveCopy(c Copy) error {
	if err := v.Remove(v.Snapshot(c.SessionID, c.SnapshotID)); err != nil {
		return err
	}
	return os.Remove(v.copyMark(c.SessionID, c.SnapshotID))
}
