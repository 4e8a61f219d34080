package keyservice

import (
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Check refuses a key or credentials that cannot work or would not be safe, and fills
// in the key's defaults.
func (c *Connector) Check(key *coppicev1.EncryptionKey, login *coppicev1.EncryptionCredentials) (err error) {
	if key.GetCaPem() != "" {
		if key.CaPem = onlyCertificates(key.GetCaPem()); !x509.NewCertPool().AppendCertsFromPEM([]byte(key.GetCaPem())) {
			return invalid("ca_pem holds no PEM certificate")
		}
	}
	switch transit, kms := key.GetTransit(), key.GetKms(); {
	case transit != nil:
		if login.GetToken() == "" || login.GetAccessKeyId()+login.GetSecretAccessKey()+login.GetSessionToken() != "" {
			return invalid("the credentials of a Transit key are a token and nothing else")
		}
		transit.Mount = cmp.Or(transit.GetMount(), "transit")
		transit.Address, err = c.checkAddress(transit.GetAddress())
	case kms == nil:
		return invalid("name a key in Transit or in KMS")
	case login.GetAccessKeyId() == "" || login.GetSecretAccessKey() == "" || login.GetToken() != "":
		return invalid("the credentials of a KMS key are an access key's id and secret, with a session token if it is temporary")
	case kms.GetEndpoint() != "":
		kms.Endpoint, err = c.checkAddress(kms.GetEndpoint())
	}
	return err
}

var addressPattern = regexp.MustCompile(`^https?://([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?$`)

func (c *Connector) checkAddress(text string) (string, error) {
	text = strings.ToLower(strings.TrimSuffix(text, "/"))
	address, err := url.Parse(text)
	if err != nil || !addressPattern.MatchString(text) {
		return "", invalid("the key service's address must be a URL with only a host and a port, such as https://vault.example.com:8200")
	}
	if address.Scheme == "http" && !c.isAllowed(address.Hostname(), cmp.Or(address.Port(), "80")) {
		return "", invalid("with http:// the credentials and keys would travel in the clear: use https://, or have the operator list the address in gateway.allow_networks or gateway.resolve")
	}
	return text, nil
}

// isAllowed reports whether the operator has listed an address as part of a private network.
func (c *Connector) isAllowed(host, port string) bool {
	if address, err := netip.ParseAddr(host); err == nil {
		return slices.ContainsFunc(c.settings.Gateway.AllowNetworks, func(text string) bool {
			network, _ := policy.ParseNetwork(text)
			return network.Contains(address)
		})
	}
	return slices.ContainsFunc(c.settings.Gateway.Resolve, func(entry string) bool {
		return strings.HasPrefix(strings.ToLower(entry), net.JoinHostPort(host, port)+"=")
	})
}

// onlyCertificates keeps only the certificates of a text, which may have had a private key too.
func onlyCertificates(text string) (certificates string) {
	for block, rest := pem.Decode([]byte(strings.TrimPrefix(text, "\ufeff"))); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates += string(pem.EncodeToMemory(block))
		}
	}
	return certificates
}

// pluginFor returns the plugin for a key, and the only settings that the plugin is given.
func pluginFor(key *coppicev1.EncryptionKey, login *coppicev1.EncryptionCredentials) (plugin, keyName string, settings map[string]any) {
	if transit := key.GetTransit(); transit != nil {
		return "hashicorp", Name(key), map[string]any{"address": transit.GetAddress(), "namespace": transit.GetNamespace(), "token": login.GetToken()}
	}
	return "aws", Name(key), map[string]any{
		"region": strings.Split(Name(key), ":")[3], "endpoint": key.GetKms().GetEndpoint(),
		"access_key_id": login.GetAccessKeyId(), "secret_access_key": login.GetSecretAccessKey(), "session_token": login.GetSessionToken(),
	}
}

// Name returns the key's name in its key service.
func Name(key *coppicev1.EncryptionKey) string {
	if transit := key.GetTransit(); transit != nil {
		return transit.GetMount() + "/keys/" + transit.GetName()
	}
	return key.GetKms().GetArn()
}

func invalid(message string) error { return status.Error(codes.InvalidArgument, message) }
