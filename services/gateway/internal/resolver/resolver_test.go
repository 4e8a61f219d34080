package resolver

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

type notes struct {
	gatewayv1.NoteServiceClient
	stored map[string][]byte // Nil while the service is unavailable.
}

func (n *notes) PutNote(_ context.Context, r *gatewayv1.PutNoteRequest, _ ...grpc.CallOption) (*gatewayv1.PutNoteResponse, error) {
	if n.stored == nil {
		return nil, status.Error(codes.Unavailable, "unavailable")
	}
	if n.stored[r.GetKey()] == nil || !r.GetIfAbsent() {
		n.stored[r.GetKey()] = r.GetValue()
	}
	return &gatewayv1.PutNoteResponse{Value: n.stored[r.GetKey()]}, nil
}

func (n *notes) GetNote(_ context.Context, r *gatewayv1.GetNoteRequest, _ ...grpc.CallOption) (*gatewayv1.GetNoteResponse, error) {
	if n.stored[r.GetKey()] == nil {
		return nil, status.Error(codes.NotFound, "absent")
	}
	return &gatewayv1.GetNoteResponse{Value: n.stored[r.GetKey()]}, nil
}

func (n *notes) addressMap() *AddressMap {
	return NewAddressMap(n, func() *credentialsv1.Subject { return nil }, func(netip.Addr) bool { return false })
}

func TestNamesThatCollideKeepTheirOwnAddressesInForks(t *testing.T) {
	var pair []string
	for seen, i := map[netip.Addr]string{}, 0; pair == nil; i++ {
		name := fmt.Sprint("n", i, ".test")
		if other, ok := seen[derive(name, 0)]; ok {
			pair = []string{other, name}
		}
		seen[derive(name, 0)] = name
	}
	lineage := &notes{stored: map[string][]byte{}}
	for _, name := range append(pair, pair...) {
		address, _, err := lineage.addressMap().Address(t.Context(), name, true)
		require.NoError(t, err)
		host, err := lineage.addressMap().Host(t.Context(), address)
		require.NoError(t, err)
		require.Equal(t, name, host)
	}
	require.Len(t, lineage.stored, 2)
}

func TestOnlyAllowedNamesAreSavedAndSavingIsRetriedAfterAnOutage(t *testing.T) {
	lineage := &notes{}
	addressMap := lineage.addressMap()
	address, durable, err := addressMap.Address(t.Context(), "api.test", true)
	require.NoError(t, err)
	require.False(t, durable)
	require.True(t, policy.SyntheticRange.Contains(address))

	lineage.stored = map[string][]byte{}
	for name, save := range map[string]bool{"api.test": true, "denied.test": false} {
		_, durable, err = addressMap.Address(t.Context(), name, save)
		require.NoError(t, err)
		require.Equal(t, save, durable)
	}
	require.Equal(t, map[string][]byte{"address/v1/" + address.String(): []byte("api.test")}, lineage.stored)
}

// The only record that a guest ever gets is a synthetic address.
func FuzzAnswer(f *testing.F) {
	for name, kind := range map[string]uint16{"API.test.": dns.TypeA, "api.test.": dns.TypeAAAA, "x.test.": dns.TypeTXT, `a\.b\000.`: dns.TypeA, ".": dns.TypeNS} {
		packet, err := new(dns.Msg).SetQuestion(name, kind).Pack()
		require.NoError(f, err)
		f.Add(packet)
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		server := Server{AddressMap: new(notes).addressMap(), Allowed: func(_ context.Context, name string) bool {
			require.Regexp(t, `^[a-z0-9_.-]{1,253}$`, name)
			return true
		}}
		packed := server.Answer(t.Context(), packet)
		if packed == nil {
			return
		}
		var reply dns.Msg
		require.NoError(t, reply.Unpack(packed))
		require.LessOrEqual(t, len(packed), dns.MinMsgSize)
		for _, record := range reply.Answer {
			require.Equal(t, dns.TypeA, reply.Question[0].Qtype)
			require.True(t, policy.SyntheticRange.Contains(netip.MustParseAddr(record.(*dns.A).A.String())))
		}
	})
}
