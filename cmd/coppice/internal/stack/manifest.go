package stack

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Manifest is the world-readable record of an unsupervised stack: one whose services are started
// one by one, by a container engine or the like.
type Manifest struct {
	Version int `json:"version"`
	FirstID int `json:"first_id"`
	// Services is empty until the preparation has finished.
	Services []string `json:"services"`
}

func (s *Stack) manifestFile() string { return s.RuntimePath("services.json") }

// Unsupervised reports whether `coppice service prepare`, and not `up`, has set the stack up.
func (s *Stack) Unsupervised() bool { return Exists(s.manifestFile()) }

// CheckSupervised fails for an unsupervised stack, which `up` and `down` must leave alone.
func (s *Stack) CheckSupervised() error {
	if s.Unsupervised() {
		return fmt.Errorf("the services of %s run one by one: stop them, and run `coppice service release`", s.DataDir)
	}
	return nil
}

// ReadManifest returns an empty manifest if there is none.
func (s *Stack) ReadManifest() (r Manifest, _ error) {
	text, err := os.ReadFile(s.manifestFile())
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	} else if err != nil {
		return r, err
	}
	if json.Unmarshal(text, &r) != nil || r.Version != formatVersion || r.FirstID <= 0 {
		return r, fmt.Errorf("%s is damaged, or from another version of Coppice: run `coppice service prepare` again", s.manifestFile())
	}
	return r, nil
}

// WriteManifest marks the stack as unsupervised, and lists the services that may start.
func (s *Stack) WriteManifest(ids Identity, prepared []*Service) error {
	r := Manifest{Version: formatVersion, FirstID: ids.FirstID}
	for _, v := range prepared {
		r.Services = append(r.Services, v.Name)
	}
	text, err := json.Marshal(r)
	if err == nil {
		err = os.MkdirAll(s.RuntimeDir, 0o755)
	}
	if err != nil {
		return err
	}
	return WriteFile(s.manifestFile(), text, Owner{Mode: 0o644})
}
