package egress

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// guardedFetch does as agents' fetch tools do: it resolves a name, refuses an address that is not public,
// and then connects to that very address, with the name only in TLS and in the Host header.
const guardedFetch = `
import http.client, ipaddress, socket, ssl, sys

def public_address(name):
    for *_, (text, *_) in socket.getaddrinfo(name, None):
        address = ipaddress.ip_address(text)
        assert address.is_global and not (address.is_private or address.is_reserved or address.is_multicast), text
    return text

name = sys.argv[1]
for port in 80, 443, 8443:
    connection = http.client.HTTPConnection(public_address(name), port)
    connection.connect()
    if port != 80:
        connection.sock = ssl.create_default_context().wrap_socket(connection.sock, server_hostname=name)
    connection.request("GET", "/", headers={"Host": f"{name}:{port}"})
    print(connection.getresponse().read().decode(), end=" ")
`

func TestAProgramsOwnAddressGuardAcceptsNames(t *testing.T) {
	r := shared(t)
	h := r.site(greeter)
	s := r.create("--allow", h.name+":80,443,8443")
	s.write("fetch.py", guardedFetch)
	assert.Equal(t, "hello hello hello", s.sh("python3 fetch.py "+h.name))
}
