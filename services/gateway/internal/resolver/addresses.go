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

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

const (
	cacheSize = 4096
	// maxAttempts is how many addresses are tried for a name that collides with others.
	maxAttempts = 8
	noteTimeout = 2 * time.Second
	// notePrefix and the address make the key of a note that holds a name.
	notePrefix = "address/v1/"
)

// syntheticRange is a reserved range, so it hides no real host, and is large enough that collisions are
// rare. It can never change, because suspended guests have these addresses cached.
var syntheticRange = netip.MustParsePrefix("240.0.0.0/5")

// AddressMap maps names to synthetic addresses for one sandbox. The addresses of allowed names are also
// saved as notes, so that forks and other gateways use the same ones.
type AddressMap struct {
	notes   gatewayv1.NoteServiceClient
	subject func() *credentialsv1.Subject
	entries *lru.Cache[netip.Addr, entry]
}

type entry struct {
	name  string
	saved bool
}

// NewAddressMap returns an empty map.
func NewAddressMap(notes gatewayv1.NoteServiceClient, subject func() *credentialsv1.Subject) *AddressMap {
	entries, _ := lru.New[netip.Addr, entry](cacheSize) // Fails only for a size of zero.
	return &AddressMap{notes: notes, subject: subject, entries: entries}
}

func derive(name string, attempt byte) netip.Addr {
	sum := sha256.Sum256(append([]byte{attempt}, name...))
	return netip.AddrFrom4([4]byte{240 | sum[0]&7, sum[1], sum[2], sum[3]})
}

// Address returns a name's address, and whether it is saved and so survives a restart of the gateway.
// Callers do not save denied names, which would use up the lineage's notes.
func (m *AddressMap) Address(ctx context.Context, name string, save bool) (address netip.Addr, durable bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	for attempt := range byte(maxAttempts) {
		address = derive(name, attempt)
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
	if !syntheticRange.Contains(address) {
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
		return "", errors.New("no allowed name has this address; look the name up again")
	case err != nil:
		return "", errors.New("the name behind this address cannot be read just now; look the name up again")
	}
	m.entries.Add(address, entry{string(note.GetValue()), true})
	return string(note.GetValue()), nil
}
