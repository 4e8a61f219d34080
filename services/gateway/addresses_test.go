package main

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/rpc"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

func (g *guest) lookUp(name string) string {
	addresses, err := g.resolver("udp").LookupHost(g.t.Context(), name+".")
	require.NoError(g.t, err)
	return addresses[0]
}

func TestAddressesOfEarlierReleasesStayValid(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	g := s.newGuest(allow(&rule{Host: "api.test"}))
	scheduler, err := rpc.Dial("unix:" + s.path("scheduler.sock"))
	require.NoError(t, err)
	defer scheduler.Close()
	_, err = gatewayv1.NewNoteServiceClient(scheduler).PutNote(t.Context(), &gatewayv1.PutNoteRequest{
		Subject: g.rules.GetSubject(), Key: "address/v1/247.1.2.3", Value: []byte("api.test"),
	})
	require.NoError(t, err)

	for _, address := range []string{"247.1.2.3", g.lookUp("api.test")} {
		assert.Contains(t, g.curl("https://api.test --resolve api.test:443:"+address), "GET api.test/")
	}
}

// Every address is local in the test's world, so its servers also answer in the synthetic range.
func TestRealHostsInTheSyntheticRange(t *testing.T) {
	t.Parallel()
	s := newStack(t)
	database := s.listen(":5432")
	go func() {
		for conn, err := database.Accept(); err == nil; conn, err = database.Accept() {
			fmt.Fprint(conn, "reached ", conn.LocalAddr())
			conn.Close()
		}
	}()
	g := s.newGuest(nil)
	query := func(address string) string {
		conn, err := g.dialAddress(t.Context(), "tcp", net.JoinHostPort(address, "5432"))
		require.NoError(t, err)
		defer conn.Close()
		require.NoError(t, conn.(*net.TCPConn).CloseWrite())
		said, _ := io.ReadAll(conn)
		return string(said)
	}
	allowAllPorts := func(hosts ...string) {
		var rules []*rule
		for _, host := range hosts {
			rules = append(rules, &rule{Host: host}, &rule{Host: host, OtherPorts: true, Opaque: true})
		}
		g.configure(allow(rules...), "")
	}
	const number = "29.1.2.3"
	denied := g.lookUp("other.test")
	assert.Contains(t, g.curl(number), "(rule: unknown-address)")

	t.Log("a rule for all addresses allows no name, and sends nothing that was meant for one to a number")
	allowAllPorts("0.0.0.0/0")
	assert.Contains(t, g.curl(number), "GET "+number+"/")
	assert.Contains(t, g.curl("other.test"), "other.test is not among")
	assert.Contains(t, query(denied), "other.test is not among")
	assert.Contains(t, g.curl("https://api.test --resolve api.test:443:"+number), "(rule: same-host)")
	assert.Contains(t, query(number), "(rule: unknown-address)")

	t.Log("a rule within the range opens every protocol, and names still work")
	allowAllPorts("29.0.0.0/8", "api.test")
	assert.Equal(t, "reached "+number+":5432", query(number))
	assert.Equal(t, "reached 203.0.113.10:5432", query(g.lookUp("api.test")))
	assert.Contains(t, query(denied), "other.test is not among")

	t.Log("a name does not take an address that a rule names")
	g = s.newGuest(nil)
	allowAllPorts(denied, "other.test")
	moved := g.lookUp("other.test")
	assert.True(t, moved != denied && strings.HasPrefix(moved, "29."), moved)
	assert.Equal(t, "reached "+denied+":5432", query(denied))
	assert.Equal(t, "reached 203.0.113.10:5432", query(moved))
}
