package main

import (
	"context"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/vault/api"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

type settings struct {
	Address      string `json:"address"`
	Token        string `json:"token"`
	TokenFile    string `json:"token_file"`
	RenewToken   bool   `json:"renew_token"`
	Namespace    string `json:"namespace"`
	CAFile       string `json:"ca_file"`
	KVMount      string `json:"kv_mount"`
	TransitMount string `json:"transit_mount"`
	Prefix       string `json:"prefix"`

	Foreign *vault.Foreign `json:"foreign"`
}

type hashicorpVault struct {
	vaultv1.UnimplementedVaultServiceServer
	settings
	client *api.Client
}

// plainPath matches a path that no ".." can lead elsewhere.
var plainPath = regexp.MustCompile(`^[\w-][\w.-]*(/[\w-][\w.-]*)*$`)

// Configure does not call the server, so that the service starts during an outage.
func (v *hashicorpVault) Configure(_ context.Context, setup vault.Setup) error {
	v.settings = settings{RenewToken: true, KVMount: "secret", TransitMount: "transit", Prefix: "coppice"}
	if err := setup.Decode(&v.settings); err != nil {
		return err
	}
	if err := v.check(); err != nil {
		return err
	}

	config := api.DefaultConfig()
	config.Address = v.Address
	config.MinRetryWait, config.MaxRetryWait = 50*time.Millisecond, 200*time.Millisecond
	if err := trust(config, v.CAFile); err != nil {
		return invalidSettings("ca_file must be a file of PEM certificates: %v", err)
	}
	var err error
	if v.Foreign != nil {
		if config.HttpClient, err = v.Foreign.Client(); err != nil {
			return invalidSettings("%v", err)
		}
	}
	if v.client, err = api.NewClient(config); err != nil {
		return invalidSettings("%v", err)
	}
	v.client.SetNamespace(v.Namespace)
	if v.RenewToken {
		go v.keepTokenAlive()
	}
	return nil
}

func (s *settings) check() error {
	address, err := url.Parse(s.Address)
	if err != nil || (address.Scheme != "https" && address.Scheme != "http") || address.Host == "" || address.User != nil {
		return invalidSettings("address must be a URL with no password, such as https://vault.example.com:8200")
	}
	for name, path := range map[string]*string{"kv_mount": &s.KVMount, "transit_mount": &s.TransitMount, "prefix": &s.Prefix} {
		if *path = strings.Trim(*path, "/"); !plainPath.MatchString(*path) {
			return invalidSettings("%s must be slash-separated words of letters, digits, '-', '_' and '.'", name)
		}
	}
	if (s.Token == "") == (s.TokenFile == "") {
		return invalidSettings("set either token or token_file")
	}
	if _, err := s.currentToken(); err != nil {
		return invalidSettings("%v", err)
	}
	return nil
}

// trust makes config verify the server against the certificates in caFile, if that is set.
func trust(config *api.Config, caFile string) error {
	if caFile == "" {
		return nil
	}
	saved, err := os.ReadFile(caFile)
	if err != nil {
		return err
	}
	// The newline stops the library from falling back to the system's certificates for an empty
	// file.
	return config.ConfigureTLS(&api.TLSConfig{CACertBytes: append(decodeText(saved), '\n')})
}

// decodeText converts text with a byte order mark, as Windows writes it, to plain UTF-8.
func decodeText(saved []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), saved) // It replaces what it cannot decode.
	return text
}

func invalidSettings(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, "settings: "+format, args...)
}
