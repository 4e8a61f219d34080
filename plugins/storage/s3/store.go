package main

import (
	"context"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

const (
	// maxPrefixLength leaves room for any key in S3's 1,024 bytes.
	maxPrefixLength = 120
	maxConnections  = 256
	// responseTimeout is how long to wait for response headers after sending a whole request.
	responseTimeout = time.Minute
	maxBackoff      = time.Second
)

type settings struct {
	Bucket   string `json:"bucket"`
	Prefix   string `json:"prefix"`
	Region   string `json:"region"`
	Endpoint string `json:"endpoint"`
	// PathStyle defaults to whether there is an endpoint.
	PathStyle       *bool  `json:"path_style"`
	AccessKeyID     string `json:"access_key_id"`
	SecretAccessKey string `json:"secret_access_key"`
	SessionToken    string `json:"session_token"`
	Profile         string `json:"profile"`
	Connections     int    `json:"connections"`
	// Env sets variables for the SDK, and overrides the AWS_ variables that the plugin inherits.
	Env map[string]string `json:"env"`
}

type store struct {
	storagev1.UnimplementedStorageServiceServer
	settings
	client   *s3.Client
	spoolDir string
	// memory limits the total size of the uploads that are buffered in memory.
	memory *semaphore.Weighted
	// conditional is set once the store has been seen to honour conditions.
	conditional atomic.Bool
}

// Configure does not call the store, so that the service starts during an outage.
func (s *store) Configure(ctx context.Context, setup storage.Setup) error {
	s.settings = settings{Connections: 16}
	if err := setup.Decode(&s.settings); err != nil {
		return err
	}
	if err := s.check(); err != nil {
		return err
	}
	for name, value := range s.Env {
		if err := os.Setenv(name, value); err != nil {
			return invalidSettings("env: a name is empty or holds '=', or a NUL is in a name or value")
		}
	}
	conf, err := config.LoadDefaultConfig(ctx, s.options()...)
	if err != nil {
		return invalidSettings("%v", err)
	}
	if conf.Region == "" {
		return invalidSettings("set region, such as us-east-1")
	}
	s.client = s3.NewFromConfig(conf, func(o *s3.Options) {
		if o.UsePathStyle = o.BaseEndpoint != nil; s.PathStyle != nil {
			o.UsePathStyle = *s.PathStyle
		}
	})
	s.spoolDir, s.memory = setup.StateDir, semaphore.NewWeighted(spoolMemory)
	return nil
}

func (s *store) options() []func(*config.LoadOptions) error {
	options := []func(*config.LoadOptions) error{
		config.WithRegion(s.Region),
		config.WithBaseEndpoint(s.Endpoint),
		config.WithSharedConfigProfile(s.Profile),
		config.WithLogger(logging.Nop{}),
		// Some stores reject the SDK's checksums. Every store checks a signed payload.
		config.WithRequestChecksumCalculation(aws.RequestChecksumCalculationWhenRequired),
		config.WithResponseChecksumValidation(aws.ResponseChecksumValidationWhenRequired),
		config.WithHTTPClient(awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) {
			t.MaxConnsPerHost, t.MaxIdleConnsPerHost, t.ResponseHeaderTimeout = s.Connections, s.Connections, responseTimeout
		})),
		config.WithRetryer(func() aws.Retryer {
			return retry.NewStandard(func(o *retry.StandardOptions) {
				o.Backoff, o.RateLimiter = retry.NewExponentialJitterBackoff(maxBackoff), ratelimit.None
			})
		}),
	}
	if s.AccessKeyID != "" {
		options = append(options, config.WithCredentialsProvider(credentials.NewStaticCredentialsProvider(s.AccessKeyID, s.SecretAccessKey, s.SessionToken)))
	}
	return options
}

func (s *settings) check() error {
	if s.Endpoint != "" {
		endpoint, err := url.Parse(s.Endpoint)
		if err != nil || (endpoint.Scheme != "https" && endpoint.Scheme != "http") || endpoint.Host == "" || endpoint.User != nil {
			return invalidSettings("endpoint must be an https:// or http:// URL with no password")
		}
	}
	if s.Prefix = strings.Trim(s.Prefix, "/"); s.Prefix != "" {
		if storage.CheckKey(s.Prefix) != nil || len(s.Prefix) > maxPrefixLength {
			return invalidSettings("prefix must be up to %d bytes of slash-separated words of letters, digits, '.', '-' and '_'", maxPrefixLength)
		}
		s.Prefix += "/"
	}
	switch {
	case s.Bucket == "" || strings.Contains(s.Bucket, "/"):
		return invalidSettings("set bucket to a bucket's name, and prefix to any folder in it")
	case s.Connections < 2 || s.Connections > maxConnections:
		return invalidSettings("connections must be from 2 to %d", maxConnections)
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

// objectKey validates a key, and returns it with the bucket's prefix.
func (s *store) objectKey(key string) (*string, error) {
	return aws.String(s.Prefix + key), storage.CheckKey(key)
}
