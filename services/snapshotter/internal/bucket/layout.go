package bucket

import (
	"crypto/rand"
	"fmt"
	"regexp"
	"strings"
)

// These are the keys and key prefixes in the bucket. They are part of the stored format.
const (
	Keys       = "keys/"
	Images     = "images/"
	Packs      = "packs/"
	Leases     = "leases/"
	Sessions   = "sessions/"
	Claims     = "claims/"
	Audit      = "audit/"
	Collection = "collection"
	Identity   = "identity"
	Ownership  = "owner"
	Successor  = "successor"
	Incomplete = "incomplete"

	ManifestSuffix = ".manifest"
)

// Owner is the organisation, or the operator, whose data key encrypts an object. It is one part of
// the object's key.
type Owner string

// Operator owns the templates that all organisations may use.
const Operator Owner = "operator"

const organisationPrefix = "org-"

var organisationPattern = regexp.MustCompile(`^[\w-]{1,128}$`)

// IsOrganisation reports whether an organisation's name is safe to use in a key.
func IsOrganisation(name string) bool { return organisationPattern.MatchString(name) }

// OwnerOf returns the Owner for an organisation, or Operator for "".
func OwnerOf(organisation string) Owner {
	if organisation == "" {
		return Operator
	}
	return Owner(organisationPrefix + organisation)
}

// Organisation reverses OwnerOf.
func (o Owner) Organisation() string {
	if o == Operator {
		return ""
	}
	return strings.TrimPrefix(string(o), organisationPrefix)
}

// DataKey is the key of the owner's wrapped data key.
func (o Owner) DataKey() string { return Keys + string(o) }

// Images is the prefix of the owner's manifests.
func (o Owner) Images() string { return Images + string(o) + "/" }

// Manifest is the key of an image's manifest.
func (o Owner) Manifest(name string) string { return o.Images() + name + ManifestSuffix }

// Session is the key of the copy of a session's record.
func (o Owner) Session(id string) string { return Sessions + string(o) + "/" + id }

// Claim is the key of a session's newest claim.
func (o Owner) Claim(id string) string { return Claims + string(o) + "/" + id }

// Segments is the prefix of the archive of the owner's audit log.
func (o Owner) Segments() string { return Audit + string(o) + "/" }

// Segment is the key of a segment of that archive.
func (o Owner) Segment(number uint64) string { return fmt.Sprintf("%s%012d", o.Segments(), number) }

// Packs is the prefix of the owner's packs.
func (o Owner) Packs() string { return Packs + string(o) + "/" }

// NewPack names a pack. A name is never used twice.
func (o Owner) NewPack() Pack { return Pack(string(o) + "/" + rand.Text()) }

// OwnerIn returns the owner in the key of a data key, a manifest, a pack or a session's record.
func OwnerIn(key string) Owner {
	_, rest, _ := strings.Cut(key, "/")
	return Pack(rest).Owner()
}

// Pack is the name, OWNER/ID, that a pack shares with its index and its damage marker.
type Pack string

// PackIn returns the pack that an object under Packs belongs to.
func PackIn(key string) Pack {
	name, _, _ := strings.Cut(strings.TrimPrefix(key, Packs), ".")
	return Pack(name)
}

// Owner is whose key encrypts the pack.
func (p Pack) Owner() Owner {
	owner, _, _ := strings.Cut(string(p), "/")
	return Owner(owner)
}

// Data is the key of the pack's chunks.
func (p Pack) Data() string { return Packs + string(p) + ".pack" }

// Index is the key of the pack's index.
func (p Pack) Index() string { return Packs + string(p) + ".index" }

// Damaged is the key of the marker that stops uploads from reusing the pack.
func (p Pack) Damaged() string { return Packs + string(p) + ".damaged" }
