package main

import (
	"context"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/secretsmanager"
	"github.com/aws/smithy-go/logging"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// maxPrefixLength leaves room for any key's name in an alias of 256 bytes.
const maxPrefixLength = 48

type settings struct {
	Region          string `json:"region"`
	Endpoint        string `json:"endpoint"`
	AccessKeyID     string `json:"access_key_id"`
	SecretAccessKey string `json:"secret_access_key"`
	SessionToken    string `json:"session_token"`
	Profile         string `json:"profile"`
	Prefix          string `json:"prefix"`
	SecretsKMSKey   string `json:"secrets_kms_key"`
	// Env is for the SDK, since a plugin inherits no environment.
	Env map[string]string `json:"env"`

	Foreign *vault.Foreign `json:"foreign"`
}

type awsVault struct {
	vaultv1.UnimplementedVaultServiceServer
	settings
	secrets *secretsmanager.Client
	kms     *kms.Client
	// creating stops concurrent callers that want the same new key from each creating, and paying
	// for, one.
	creating sync.Mutex
}

// Configure does not call AWS, so that the service starts during an outage.
func (v *awsVault) Configure(ctx context.Context, setup vault.Setup) error {
	v.settings = settings{Prefix: "coppice"}
	if err := setup.Decode(&v.settings); err != nil {
		return err
	}
	if err := v.check(); err != nil {
		return err
	}
	if v.Foreign != nil {
		return v.configureForeign()
	}
	for name, value := range v.Env {
		if err := os.Setenv(name, value); err != nil {
			return invalidSettings("env: a name is empty or holds '=', or a NUL is in a name or value")
		}
	}

	options := []func(*config.LoadOptions) error{
		config.WithRegion(v.Region),
		config.WithBaseEndpoint(v.Endpoint),
		config.WithSharedConfigProfile(v.Profile),
		config.WithLogger(logging.Nop{}),
		config.WithRetryer(newRetryer),
	}
	if v.AccessKeyID != "" {
		options = append(options, config.WithCredentialsProvider(credentials.NewStaticCredentialsProvider(v.AccessKeyID, v.SecretAccessKey, v.SessionToken)))
	}
	conf, err := config.LoadDefaultConfig(ctx, options...)
	if err != nil {
		return invalidSettings("%v", err)
	}
	if v.Region = conf.Region; v.Region == "" {
		return invalidSettings("set region, such as us-east-1")
	}
	conf.Credentials = redactingProvider{conf.Credentials}
	v.secrets, v.kms = secretsmanager.NewFromConfig(conf), kms.NewFromConfig(conf)
	return nil
}

// configureForeign loads no default configuration, so that the SDK cannot use the host's
// credentials.
func (v *awsVault) configureForeign() error {
	client, err := v.Foreign.Client()
	if err != nil {
		return invalidSettings("%v", err)
	}
	conf := aws.Config{
		Region: v.Region, HTTPClient: client, Retryer: newRetryer,
		Credentials: redactingProvider{credentials.NewStaticCredentialsProvider(v.AccessKeyID, v.SecretAccessKey, v.SessionToken)},
	}
	if v.Endpoint != "" {
		conf.BaseEndpoint = &v.Endpoint
	}
	v.secrets, v.kms = secretsmanager.NewFromConfig(conf), kms.NewFromConfig(conf)
	return nil
}

func newRetryer() aws.Retryer {
	return retry.NewStandard(func(o *retry.StandardOptions) { o.Backoff = retry.NewExponentialJitterBackoff(500 * time.Millisecond) })
}

func (s *settings) check() error {
	if s.Endpoint != "" {
		endpoint, err := url.Parse(s.Endpoint)
		if err != nil || (endpoint.Scheme != "https" && endpoint.Scheme != "http") || endpoint.Host == "" || endpoint.User != nil {
			return invalidSettings("endpoint must be an https:// or http:// URL with no password")
		}
	}
	s.Prefix = strings.Trim(s.Prefix, "/")
	switch {
	case vault.CheckSecretName(s.Prefix) != nil || len(s.Prefix) > maxPrefixLength:
		return invalidSettings("prefix must be up to %d bytes of slash-separated words of letters, digits, '-' and '_'", maxPrefixLength)
	case strings.HasPrefix(s.Prefix+"/", "aws/"):
		return invalidSettings("prefix must not begin with aws/, which AWS keeps for itself")
	case (s.AccessKeyID == "") != (s.SecretAccessKey == ""), s.SessionToken != "" && s.AccessKeyID == "":
		return invalidSettings("set both access_key_id and secret_access_key, or neither and no session_token")
	case s.AccessKeyID != "" && s.Profile != "":
		return invalidSettings("set access_key_id or profile, not both")
	}
	return nil
}

func invalidSettings(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, "settings: "+format, args...)
}
