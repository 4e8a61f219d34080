package stack

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	mathrand "math/rand/v2"
	"os"

	"github.com/google/renameio/v2"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/config"
)

const (
	// formatVersion is that of stack.json, and of the data directory's layout.
	formatVersion = 1

	// Each stack draws a block of user and group ids from a range that neither
	// distributions, systemd nor container runtimes hand out. No account is made.
	lowestID = 0x7000_0000
	idRange  = 0x0ff0_0000
	idBlock  = 64
)

// identity is what a stack draws once and keeps, in stack.json.
type identity struct {
	Version int    `json:"version"`
	FirstID int    `json:"first_id"`
	APIKey  string `json:"api_key"`
	// PlatformKey is that of the edge and of these commands, which an admin cannot revoke.
	PlatformKey string `json:"platform_key"`
	// Member is set on a host that has joined a fleet, or tried to.
	Member *member `json:"member,omitempty"`
}

func (i identity) user(v *service) int {
	if v == node {
		return 0
	}
	return i.FirstID + int(v.number)
}

func (i identity) group(v *service) int {
	if v == node {
		// The snapshotter reads the files that the node makes.
		v = snapshotter
	}
	return i.FirstID + int(v.number)
}

// callers is the group of the services that may reach v's socket.
func (i identity) callers(v *service) int { return i.FirstID + idBlock/2 + int(v.number) }

func (s *stack) readIdentity() (identity, error) {
	text, err := os.ReadFile(s.data("stack.json"))
	if err != nil {
		return identity{}, err
	}
	return parseIdentity(text, s.data("stack.json"))
}

func parseIdentity(text []byte, source string) (ids identity, _ error) {
	err := json.Unmarshal(text, &ids)
	if ids.Version > formatVersion {
		return ids, fmt.Errorf("%s has format %d, and this Coppice reads up to %d: upgrade Coppice", source, ids.Version, formatVersion)
	}
	if err != nil || ids.FirstID <= 0 || ids.FirstID > maxFirstID || ids.APIKey == "" || ids.PlatformKey == "" {
		return ids, fmt.Errorf("%s is damaged: put it back from a backup", source)
	}
	return ids, nil
}

func (s *stack) ensureIdentity() (identity, error) {
	ids, err := s.readIdentity()
	if !errors.Is(err, fs.ErrNotExist) {
		return ids, err
	}
	if exists(s.data("state", snapshotter.name)) {
		return ids, fmt.Errorf("%s is missing, and says who owns the rest: put it back from a backup", s.data("stack.json"))
	}
	ids = identity{
		Version:     formatVersion,
		FirstID:     cmp.Or(s.firstID, lowestID+idBlock*mathrand.IntN(idRange/idBlock)),
		APIKey:      apikey.New(),
		PlatformKey: apikey.New(),
	}
	return ids, s.writeIdentity(ids)
}

// adoptKeys takes the keys that the settings name in place of those drawn, so that
// control hosts can have the same.
func (s *stack) adoptKeys(ids *identity, conf config.Scheduler) (err error) {
	drawn := *ids
	if conf.BootstrapKeyFile != "" {
		if ids.APIKey, err = apikey.Read(conf.BootstrapKeyFile); err != nil {
			return fmt.Errorf("scheduler.bootstrap_key_file: %w", err)
		}
	}
	if conf.PlatformKeyFile != "" {
		if ids.PlatformKey, err = apikey.Read(conf.PlatformKeyFile); err != nil {
			return fmt.Errorf("scheduler.platform_key_file: %w", err)
		}
	}
	if ids.APIKey == ids.PlatformKey {
		return errors.New("scheduler.bootstrap_key_file and platform_key_file must hold different keys")
	}
	if *ids == drawn {
		return nil
	}
	return s.writeIdentity(*ids)
}

func (s *stack) writeIdentity(ids identity) error {
	text, err := json.Marshal(ids)
	if err != nil {
		return err
	}
	return renameio.WriteFile(s.data("stack.json"), text, 0o600)
}
