//go:build long

package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The port and session come from the whole first label of the host name, and from nothing after it.
func FuzzPortHost(f *testing.F) {
	const id = "ses0123456789abcdefg"
	for _, host := range []string{"8080-" + id + ".localhost:7423", "a.80-" + id + ".test", "80-" + id + "x.test", "80-" + id} {
		f.Add(host, uint16(80))
	}
	f.Fuzz(func(t *testing.T, host string, port uint16) {
		if named := portHost.FindStringSubmatch(host); named != nil {
			label, _, _ := strings.Cut(host, ".")
			require.Equal(t, label, named[1]+"-"+named[2])
		}
		require.Equal(t, []string{fmt.Sprint(port), id}, portHost.FindStringSubmatch(fmt.Sprint(port, "-", id, ".", host))[1:])
	})
}
