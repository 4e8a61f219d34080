package outlive

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
)

// Save writes value to a JSON file atomically. It does not sync, since no sandbox outlives its
// host.
func Save(path string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	temp := path + ".new"
	if err := os.WriteFile(temp, content, 0o600); err != nil {
		return err
	}
	return os.Rename(temp, path)
}

// Load reads a JSON file into value, and reports whether it exists. An empty file, as left by a
// power cut, counts as missing.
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
