package upstream

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/coppice/coppice/internal/config"
)

func TestPermitted(t *testing.T) {
	listed := []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16"), netip.MustParsePrefix("fd00:1::/32")}
	own := []netip.Addr{netip.MustParseAddr("203.0.113.7"), netip.MustParseAddr("2001:db8::7")}
	for want, addresses := range map[bool]string{
		true: "203.0.113.8 172.32.0.1 100.128.0.1 2001:db8::8 10.1.2.3 fd00:1::1",
		false: `0.0.0.0 127.0.0.1 127.9.9.9 10.2.0.1 172.31.0.1 192.168.1.1 169.254.169.254 168.63.129.16 100.100.100.200
			192.0.0.192 198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255 203.0.113.7 2001:db8::7
			:: ::1 ::127.0.0.1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 64:ff9b:1::1 2002:7f00:1:: 2001::1`,
	} {
		for text := range strings.FieldsSeq(addresses) {
			forms := []string{text}
			if netip.MustParseAddr(text).Is4() {
				forms = append(forms, "::ffff:"+text, "64:ff9b::"+text)
			}
			for _, form := range forms {
				assert.Equal(t, want, permitted(netip.MustParseAddr(form), listed, own), form)
			}
		}
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, settings := range map[string]config.Gateway{
		"NAME:PORT=IP:PORT":        {Resolve: []string{"a.test=127.0.0.1:1"}},
		"gateway.allow_networks":   {AllowNetworks: []string{"10/8"}},
		"gateway.resolver":         {Resolver: "dns.test"},
		"holds no PEM certificate": {CAFiles: []string{"guard.go"}},
	} {
		_, err := NewDialer(settings)
		assert.ErrorContains(t, err, want)
	}
}
