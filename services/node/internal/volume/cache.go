package volume

import (
	"os"
	"strings"
	"time"
)

// CachedSnapshot is a local snapshot that is also in object storage, so the node may evict it.
type CachedSnapshot struct {
	SessionID, SnapshotID string
	LastUsed              time.Time
}

func (v *Volume) cacheMarker(sessionID, id string) string { return v.path("copies", sessionID+"."+id) }

// MarkCached records that a snapshot is in object storage, and that it was just used.
func (v *Volume) MarkCached(sessionID, id string) error {
	if err := os.WriteFile(v.cacheMarker(sessionID, id), nil, 0o600); err != nil {
		return err
	}
	return v.TouchCached(sessionID, id)
}

// TouchCached records a use of a snapshot. It fails if the snapshot is not marked as cached.
func (v *Volume) TouchCached(sessionID, id string) error {
	return os.Chtimes(v.cacheMarker(sessionID, id), time.Time{}, time.Now())
}

// Cached reports whether a snapshot is marked as cached.
func (v *Volume) Cached(sessionID, id string) (CachedSnapshot, bool) {
	info, err := os.Stat(v.cacheMarker(sessionID, id))
	if err != nil {
		return CachedSnapshot{}, false
	}
	return CachedSnapshot{sessionID, id, info.ModTime()}, true
}

// ListCached lists the cached snapshots. Some may have been deleted since they were marked.
func (v *Volume) ListCached() (cached []CachedSnapshot, err error) {
	markers, err := names(v.path("copies"))
	for _, marker := range markers {
		sessionID, id, _ := strings.Cut(marker, ".")
		if c, ok := v.Cached(sessionID, id); ok && id != "" {
			cached = append(cached, c)
		}
	}
	return cached, err
}

// RemoveCached removes a cached snapshot and its marker.
func (v *Volume) RemoveCached(c CachedSnapshot) error {
	if err := v.Remove(v.Snapshot(c.SessionID, c.SnapshotID)); err != nil {
		return err
	}
	return os.Remove(v.cacheMarker(c.SessionID, c.SnapshotID))
}
