// Package names is a guest's DNS. It asks nobody: every name gets a made-up
// address, by which the gateway later knows what the guest meant to reach.
package names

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
	maxRemembered = 4096
	// maxAttempts is how many addresses a name may try, when others have them.
	maxAttempts = 8
	noteTimeout = 2 * time.Second
	// notePrefix and the address make the key of a note that holds a name.
	notePrefix = "address/v1/"
)

// madeUp is reserved, so it hides no real host, and is large enough that names
// seldom meet. Suspended guests hold these addresses: it can never change.
var madeUp = netip.MustParsePrefix("240.0.0.0/5")

// Book pairs names with addresses for one sandbox. The pairs that matter are also
// notes of the lineage, so that forks and other gateways agree.
type Book struct {
	notes   gatewayv1.NoteServiceClient
	subject func() *credentialsv1.Subject
	entries *lru.Cache[netip.Addr, entry]
}

type entry struct {
	name  string
	noted bool
}

// NewBook returns an empty book.
func NewBook(notes gatewayv1.NoteServiceClient, subject func() *credentialsv1.Subject) *Book {
	entries, _ := lru.New[netip.Addr, entry](maxRemembered) // Fails only for a size of zero.
	return &Book{notes: notes, subject: subject, entries: entries}
}

func derive(name string, attempt byte) netip.Addr {
	sum := sha256.Sum256(append([]byte{attempt}, name...))
	return netip.AddrFrom4([4]byte{240 | sum[0]&7, sum[1], sum[2], sum[3]})
}

// Address returns a name's address, and whether that will outlast this gateway.
// Only a name to keep is noted, so denied ones cost the lineage nothing.
func (b *Book) Address(ctx context.Context, name string, keep bool) (address netip.Addr, lasting bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	for attempt := range byte(maxAttempts) {
		address = derive(name, attempt)
		holder, known := b.entries.Get(address)
		if !known {
			holder = entry{name: name}
		}
		if holder.name == name && keep && !holder.noted {
			note, err := b.notes.PutNote(ctx, &gatewayv1.PutNoteRequest{
				Subject: b.subject(), Key: notePrefix + address.String(), Value: []byte(name), IfAbsent: true,
			})
			// Without the note the address still works here, and the next lookup tries again.
			if err == nil {
				holder = entry{string(note.GetValue()), true}
			}
		}
		b.entries.Add(address, holder)
		if holder.name == name {
			return address, holder.noted, nil
		}
	}
	return netip.Addr{}, false, errors.New("other names have all of this one's addresses")
}

// Host returns the name behind a made-up address, and any other address as it is.
// Its errors are for the agent to read.
func (b *Book) Host(ctx context.Context, address netip.Addr) (string, error) {
	if !madeUp.Contains(address) {
		return address.String(), nil
	}
	if holder, known := b.entries.Get(address); known {
		return holder.name, nil
	}
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	note, err := b.notes.GetNote(ctx, &gatewayv1.GetNoteRequest{Subject: b.subject(), Key: notePrefix + address.String()}, grpc.WaitForReady(true))
	switch {
	case status.Code(err) == codes.NotFound:
		return "", errors.New("no allowed name has this address; look the name up again")
	case err != nil:
		return "", errors.New("the name behind this address cannot be read just now; look the name up again")
	}
	b.entries.Add(address, entry{string(note.GetValue()), true})
	return string(note.GetValue()), nil
}
