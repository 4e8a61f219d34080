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
)

const (
	// formatVersion is the version of stack.json and of the data directory's layout.
	formatVersion = 1

	// Each stack picks a random block of user and group ids from a range that distributions,
	// systemd and container runtimes do not use. No accounts are created.
	lowestID = 0x7000_0000
	idRange  = 0x0ff0_0000
	idBlock  = 64
)

// MaxFirstID keeps a whole block of ids within a signed 32-bit number, as container engines
// require.
const MaxFirstID = 1<<31 - idBlock

// Identity is the content of stack.json: the ids and keys that a stack generates once.
type Identity struct {
	Version int    `json:"version"`
	FirstID int    `json:"first_id"`
	APIKey  string `json:"api_key"`
	// PlatformKey is used by the edge and the host commands. An admin cannot revoke it.
	PlatformKey string `json:"platform_key"`
	// Member is set on a host that has joined a fleet, or tried to.
	Member *Member `json:"member,omitempty"`
}

// Member records a node's enrolment in a fleet.
type Member struct {
	Node      string `json:"node"`
	Enrolment string `json:"enrolment"`
	// OffersBase is set if the fleet had no base template when the node joined, so that this
	// node builds it.
	OffersBase bool `json:"offers_base"`
}

// User is the id of the user that the service runs as.
func (i Identity) User(v *Service) int {
	if v == Node {
		return 0
	}
	return i.FirstID + int(v.number)
}

// Group is the id of the service's primary group.
func (i Identity) Group(v *Service) int {
	if v == Node {
		// The snapshotter reads the files that the node makes.
		v = Snapshotter
	}
	return i.FirstID + int(v.number)
}

// SocketGroup is the id of the group whose members may connect to the service's socket.
func (i Identity) SocketGroup(v *Service) int { return i.FirstID + idBlock/2 + int(v.number) }

// OwnedBy is the ownership of a file that belongs to the service.
func (i Identity) OwnedBy(v *Service, mode os.FileMode) Owner {
	return Owner{User: i.User(v), Group: i.Group(v), Mode: mode}
}

// ReadableBy is the ownership of a file that root writes and only the service can read.
func (i Identity) ReadableBy(v *Service) Owner { return Owner{Group: i.Group(v), Mode: 0o640} }

// ReadIdentity reads stack.json.
func (s *Stack) ReadIdentity() (Identity, error) {
	text, err := os.ReadFile(s.DataPath("stack.json"))
	if err != nil {
		return Identity{}, err
	}
	return ParseIdentity(text, s.DataPath("stack.json"))
}

// ParseIdentity parses the content of a stack.json. source names it in errors.
func ParseIdentity(text []byte, source string) (ids Identity, _ error) {
	err := json.Unmarshal(text, &ids)
	if ids.Version > formatVersion {
		return ids, fmt.Errorf("%s has format %d, and this Coppice reads up to %d: upgrade Coppice", source, ids.Version, formatVersion)
	}
	if err != nil || ids.FirstID <= 0 || ids.FirstID > MaxFirstID || ids.APIKey == "" || ids.PlatformKey == "" {
		return ids, fmt.Errorf("%s is damaged: restore it from a backup", source)
	}
	return ids, nil
}

// EnsureIdentity reads stack.json, or creates it for a new stack. A firstID of zero picks a
// random one.
func (s *Stack) EnsureIdentity(firstID int) (Identity, error) {
	ids, err := s.ReadIdentity()
	if !errors.Is(err, fs.ErrNotExist) {
		return ids, err
	}
	if Exists(s.DataPath("state", Snapshotter.Name)) {
		return ids, fmt.Errorf("%s is missing, and it records which users own the other files: restore it from a backup", s.DataPath("stack.json"))
	}
	ids = Identity{
		Version:     formatVersion,
		FirstID:     cmp.Or(firstID, lowestID+idBlock*mathrand.IntN(idRange/idBlock)),
		APIKey:      apikey.New(),
		PlatformKey: apikey.New(),
	}
	return ids, s.WriteIdentity(ids)
}

// WriteIdentity replaces stack.json.
func (s *Stack) WriteIdentity(ids Identity) error {
	text, err := json.Marshal(ids)
	if err != nil {
		return err
	}
	return renameio.WriteFile(s.DataPath("stack.json"), text, 0o600)
}
