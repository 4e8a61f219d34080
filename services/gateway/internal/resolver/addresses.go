// Package resolver is a guest's DNS server. It never queries another server. Every name gets a synthetic
// address, from which the gateway later recovers the name that the guest wants to reach.
package resolver

import (
	"context"
	"crypto/sha256"
	"errors"
	"net/netip"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

const (
	cacheSize = 4096
	// maxAttempts is how many addresses are tried for a name that collides with others. The first half of
	// the attempts also avoid real hosts, which a rule for the whole range makes impossible.
	maxAttempts = 16
	noteTimeout = 2 * time.Second
	// notePrefix and the address make the key of a note that holds a name.
	notePrefix = "address/v1/"
)

// formerRange holds the addresses that earlier releases gave out. Suspended guests have them cached.
var formerRange = netip.MustParsePrefix("240.0.0.0/5")

// ErrNoName means that an address looks synthetic, but stands for no name.
var ErrNoName = errors.New("no allowed name has this address; look the name up again")

// AddressMap maps names to synthetic addresses for one sandbox. The addresses of allowed names are also
// saved as notes, so that forks and other gateways use the same ones.
type AddressMap struct {
	notes   gatewayv1.NoteServiceClient
	subject func() *credentialsv1.Subject
	isReal  func(netip.Addr) bool
	entries *lru.Cache[netip.Addr, entry]
}

type entry struct {
	name  string
	saved bool
}

// NewAddressMap returns an empty map. isReal reports whether an address is known to be a real host's.
func NewAddressMap(notes gatewayv1.NoteServiceClient, subject func() *credentialsv1.Subject, isReal func(netip.Addr) bool) *AddressMap {
	entries, _ := lru.New[netip.Addr, entry](cacheSize) // Fails only for a size of zero.
	return &AddressMap{notes: notes, subject: subject, isReal: isReal, entries: entries}
}

func derive(name string, attempt byte) netip.Addr {
	sum := sha256.Sum256(append([]byte{attempt}, name...))
	// Some programs take a last byte of 0 or 255 for a network or a broadcast.
	return netip.AddrFrom4([4]byte{policy.SyntheticRange.Addr().As4()[0], sum[1], sum[2], 1 + sum[3]%254})
}

// Address returns a name's address, and whether it is saved and so survives a restart of the gateway.
// Callers do not save denied names, which would use up the lineage's notes.
func (m *AddressMap) Address(ctx context.Context, name string, save bool) (address netip.Addr, durable bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	for attempt := range byte(maxAttempts) {
		address = derive(name, attempt)
		if attempt < maxAttempts/2 && m.isReal(address) {
			continue
		}
		owner, known := m.entries.Get(address)
		if !known {
			owner = entry{name: name}
		}
		if owner.name == name && save && !owner.saved {
			note, err := m.notes.PutNote(ctx, &gatewayv1.PutNoteRequest{
				Subject: m.subject(), Key: notePrefix + address.String(), Value: []byte(name), IfAbsent: true,
			})
			// Without the note the address still works here, and the next lookup tries again.
			if err == nil {
				owner = entry{string(note.GetValue()), true}
			}
		}
		m.entries.Add(address, owner)
		if owner.name == name {
			return address, owner.saved, nil
		}
	}
	return netip.Addr{}, false, errors.New("all candidate addresses are taken by other names")
}

// Host returns the name behind a synthetic address, and any other address as it is.
// Its errors are for the agent to read.
func (m *AddressMap) Host(ctx context.Context, address netip.Addr) (string, error) {
	if !policy.SyntheticRange.Contains(address) && !formerRange.Contains(address) {
		return address.String(), nil
	}
	if owner, known := m.entries.Get(address); known {
		return owner.name, nil
	}
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	note, err := m.notes.GetNote(ctx, &gatewayv1.GetNoteRequest{Subject: m.subject(), Key: notePrefix + address.String()}, grpc.WaitForReady(true))
	switch {
	case status.Code(err) == codes.NotFound:
		return "", ErrNoName
	case err != nil:
		return "", errors.New("the name behind this address cannot be read just now; look the name up again")
	}
	m.entries.Add(address, entry{string(note.GetValue()), true})
	return string(note.GetValue()), nil
}
