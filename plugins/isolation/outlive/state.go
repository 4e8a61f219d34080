package outlive

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
)

// Save writes a file whole or not at all. It does not sync, since no sandbox
// outlives its host.
func Save(path string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	draft := path + ".new"
	if err := os.WriteFile(draft, content, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// Load reports whether the file was there. A host that lost power may have left
// it empty, which counts as missing.
func Load(path string, value any) (bool, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || (err == nil && len(content) == 0) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return true, json.Unmarshal(content, value)
}
