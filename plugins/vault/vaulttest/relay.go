package vaulttest

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// Relay is a proxy between one plugin and a vault's HTTP server, so that test cases can share the
// server and still inject their own faults.
type Relay struct {
	// URL is for the plugin's settings.
	URL   string
	fault atomic.Pointer[Fault]
}

// Fault may answer a request instead of the server, and reports whether it did.
type Fault func(http.ResponseWriter, *http.Request) bool

// NewRelay relays to the server at that URL until the test ends.
func NewRelay(t *testing.T, server string) *Relay {
	target, err := url.Parse(server)
	require.NoError(t, err)
	relay, proxy := &Relay{}, httputil.NewSingleHostReverseProxy(target)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if fault := relay.fault.Load(); fault == nil || *fault == nil || !(*fault)(w, r) {
			proxy.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(front.Close)
	relay.URL = front.URL
	return relay
}

// SetFault replaces the fault. Nil ends it.
func (r *Relay) SetFault(fault Fault) {
	r.fault.Store(&fault)
}

// SetReachable implements Vault.SetReachable. During an outage, every connection is dropped.
func (r *Relay) SetReachable(reachable bool) {
	if reachable {
		r.SetFault(nil)
		return
	}
	r.SetFault(func(http.ResponseWriter, *http.Request) bool { panic(http.ErrAbortHandler) })
}
