package main

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/kms/types"
	"github.com/aws/aws-sdk-go-v2/service/secretsmanager"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/vault/vaulttest"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

type object = map[string]any

// tenant is one test case's part of the shared server: everything under one prefix.
type tenant struct {
	t        *testing.T
	prefix   string
	kms      *kms.Client
	secrets  *secretsmanager.Client
	relay    *vaulttest.Relay
	settings object
	plugin   vaultv1.VaultServiceClient
}

func newTenant(t *testing.T, server object) *tenant {
	endpoint := server["endpoint"].(string)
	conf := aws.Config{Region: server["region"].(string), BaseEndpoint: &endpoint, Credentials: credentials.NewStaticCredentialsProvider("owner", "owner", "")}
	n := &tenant{t: t, prefix: rand.Text(), kms: kms.NewFromConfig(conf), secrets: secretsmanager.NewFromConfig(conf), relay: vaulttest.NewRelay(t, endpoint), settings: maps.Clone(server)}
	n.settings["endpoint"], n.settings["prefix"] = n.relay.URL, n.prefix
	return n
}

func (n *tenant) ok(_ any, err error) {
	n.t.Helper()
	require.NoError(n.t, err)
}

func (n *tenant) alias(name string) *string { return aws.String("alias/" + n.prefix + "/" + name) }

func (n *tenant) describe(id *string) *types.KeyMetadata {
	described, err := n.kms.DescribeKey(n.t.Context(), &kms.DescribeKeyInput{KeyId: id})
	require.NoError(n.t, err)
	return described.KeyMetadata
}

func (n *tenant) newKey(input *kms.CreateKeyInput, options ...func(*kms.Options)) *string {
	created, err := n.kms.CreateKey(n.t.Context(), input, options...)
	require.NoError(n.t, err)
	return created.KeyMetadata.Arn
}

func (n *tenant) setKeyEnabled(name string, enabled bool) {
	if id := n.describe(n.alias(name)).KeyId; enabled {
		n.ok(n.kms.EnableKey(n.t.Context(), &kms.EnableKeyInput{KeyId: id}))
	} else {
		n.ok(n.kms.DisableKey(n.t.Context(), &kms.DisableKeyInput{KeyId: id}))
	}
}

func (n *tenant) tryStart(changes object) (err error) {
	settings := maps.Clone(n.settings)
	maps.Copy(settings, changes)
	n.plugin, err = vaulttest.Start(n.t, testbed.Bin(n.t, "coppice-vault-aws"), settings)
	return err
}

func (n *tenant) start(changes object) { require.NoError(n.t, n.tryStart(changes)) }

func (n *tenant) put() error {
	_, err := n.plugin.PutSecret(n.t.Context(), &vaultv1.PutSecretRequest{Name: "s", Value: []byte("hunter2")})
	return err
}

func (n *tenant) get() (string, error) {
	got, err := n.plugin.GetSecret(n.t.Context(), &vaultv1.GetSecretRequest{Name: "s"})
	return string(got.GetValue()), err
}

func (n *tenant) wrap(key string, create bool) ([]byte, error) {
	response, err := n.plugin.WrapKey(n.t.Context(), &vaultv1.WrapKeyRequest{KeyName: key, Plaintext: []byte("hunter2"), CreateKey: create})
	return response.GetCiphertext(), err
}

func (n *tenant) mustWrap(key string, create bool) []byte {
	ciphertext, err := n.wrap(key, create)
	require.NoError(n.t, err)
	return ciphertext
}

func (n *tenant) unwrap(key string, ciphertext []byte) error {
	response, err := n.plugin.UnwrapKey(n.t.Context(), &vaultv1.UnwrapKeyRequest{KeyName: key, Ciphertext: ciphertext})
	if err == nil {
		require.Equal(n.t, "hunter2", string(response.GetPlaintext()))
	}
	return err
}

func (n *tenant) requireError(err error, code codes.Code, text string) {
	n.t.Helper()
	require.Equal(n.t, code, status.Code(err), "%v", err)
	require.ErrorContains(n.t, err, text)
	require.NotContains(n.t, err.Error(), "hunter2")
	require.NotContains(n.t, err.Error(), "aHVudGVyMg")
}

// injectError fails the next calls of an operation with an error that moto never returns, and whose
// message echoes the request. It returns a counter of the remaining failures.
func (n *tenant) injectError(operation, code string, times int32) *atomic.Int32 {
	var left atomic.Int32
	left.Store(times)
	n.relay.SetFault(func(w http.ResponseWriter, r *http.Request) bool {
		if !calls(r, operation) || left.Add(-1) < 0 {
			return false
		}
		message, _ := io.ReadAll(r.Body)
		if code == accessDenied {
			message = []byte("not authorized")
		}
		w.WriteHeader(http.StatusBadRequest)
		_ = json.NewEncoder(w).Encode(object{"__type": code, "message": string(message)})
		return true
	})
	return &left
}

func calls(r *http.Request, operation string) bool {
	return strings.HasSuffix(r.Header.Get("X-Amz-Target"), "."+operation)
}

func TestAgainstMoto(t *testing.T) {
	server := testbed.Moto(t)
	t.Run("conformance", func(t *testing.T) {
		vaulttest.Run(t, vaulttest.Plugin{
			Path: testbed.Bin(t, "coppice-vault-aws"),
			NewVault: func(t *testing.T) vaulttest.Vault {
				n := newTenant(t, server)
				return vaulttest.Vault{Settings: n.settings, SetKeyEnabled: n.setKeyEnabled, SetReachable: n.relay.SetReachable}
			},
		})
	})
	for name, check := range map[string]func(*tenant){
		"a customer's key is named by its ARN":            customerKey,
		"an alias may move within the account":            movedAlias,
		"only a key's own errors are a revocation":        keyErrors,
		"the loser of a race discards its key":            lostRace,
		"a new key or value may be slow to appear":        eventualConsistency,
		"a secret is edited and deleted by hand":          manualEdits,
		"a profile signs in, and its errors leak nothing": profile,
		"bad settings are refused":                        badSettings,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(newTenant(t, server))
		})
	}
}

func customerKey(n *tenant) {
	n.start(nil)
	otherRegion := func(options *kms.Options) { options.Region = "eu-west-1" }
	key := n.newKey(&kms.CreateKeyInput{}, otherRegion)
	ciphertext := n.mustWrap(*key, false)
	require.NoError(n.t, n.unwrap(*key, ciphertext))
	n.ok(n.kms.ScheduleKeyDeletion(n.t.Context(), &kms.ScheduleKeyDeletionInput{KeyId: aws.String(path.Base(*key)), PendingWindowInDays: aws.Int32(7)}, otherRegion))
	n.requireError(n.unwrap(*key, ciphertext), codes.FailedPrecondition, "PendingDeletion")

	_, err := n.wrap(*n.newKey(&kms.CreateKeyInput{KeySpec: types.KeySpecHmac256, KeyUsage: types.KeyUsageTypeGenerateVerifyMac}), false)
	n.requireError(err, codes.InvalidArgument, "symmetric")
	_, err = n.wrap("alias/not-ours-to-make", true)
	n.requireError(err, codes.FailedPrecondition, "has no key")
}

func movedAlias(n *tenant) {
	n.start(nil)
	ciphertext, first := n.mustWrap("key", true), n.describe(n.alias("key"))
	n.ok(n.kms.UpdateAlias(n.t.Context(), &kms.UpdateAliasInput{AliasName: n.alias("key"), TargetKeyId: n.newKey(&kms.CreateKeyInput{})}))
	require.NoError(n.t, n.unwrap("key", ciphertext))

	forged, _ := decodeWrapped(ciphertext)
	forged.KeyARN = strings.Replace(forged.KeyARN, *first.AWSAccountId, "999999999999", 1)
	encoded, err := forged.encode()
	require.NoError(n.t, err)
	n.requireError(n.unwrap("key", encoded), codes.DataLoss, "not wrapped under")

	n.ok(n.kms.DisableKey(n.t.Context(), &kms.DisableKeyInput{KeyId: first.KeyId}))
	n.requireError(n.unwrap("key", ciphertext), codes.FailedPrecondition, *first.Arn)
	n.start(object{"region": "eu-west-1"})
	n.requireError(n.unwrap("key", ciphertext), codes.Unavailable, "set it back")
}

func keyErrors(n *tenant) {
	n.start(nil)
	ciphertext := n.mustWrap("key", true)
	for name, code := range map[string]codes.Code{
		accessDenied:                  codes.FailedPrecondition,
		keyDisabled:                   codes.FailedPrecondition,
		"UnrecognizedClientException": codes.Unavailable,
		"InvalidSignatureException":   codes.Unavailable,
		"ExpiredTokenException":       codes.Unavailable,
		"KeyUnavailableException":     codes.Unavailable,
		"KMSInvalidStateException":    codes.Unavailable,
		"ThrottlingException":         codes.Unavailable,
	} {
		mention := name
		if name == keyDisabled {
			mention = "is disabled"
		}
		n.injectError("Decrypt", name, 100)
		n.requireError(n.unwrap("key", ciphertext), code, mention)
		n.injectError("Encrypt", name, 100)
		_, err := n.wrap("key", false)
		n.requireError(err, code, mention)
	}
	n.injectError("CreateKey", accessDenied, 1)
	_, err := n.wrap("new", true)
	n.requireError(err, codes.Unavailable, "CreateKey")
	n.injectError("PutSecretValue", limitExceeded, 100)
	n.requireError(n.put(), codes.ResourceExhausted, limitExceeded)
}

func lostRace(n *tenant) {
	n.start(nil)
	winner := n.newKey(&kms.CreateKeyInput{})
	n.relay.SetFault(func(_ http.ResponseWriter, r *http.Request) bool {
		if calls(r, "CreateAlias") {
			_, _ = n.kms.CreateAlias(r.Context(), &kms.CreateAliasInput{AliasName: n.alias("key"), TargetKeyId: winner})
		}
		return false
	})
	sealed, _ := decodeWrapped(n.mustWrap("key", true))
	require.Equal(n.t, *winner, sealed.KeyARN)

	keys, err := n.kms.ListKeys(n.t.Context(), &kms.ListKeysInput{Limit: aws.Int32(1000)})
	require.NoError(n.t, err)
	var states []types.KeyState
	for _, listed := range keys.Keys {
		if key := n.describe(listed.KeyId); strings.HasSuffix(aws.ToString(key.Description), *n.alias("key")) {
			states = append(states, key.KeyState)
		}
	}
	require.Equal(n.t, []types.KeyState{types.KeyStatePendingDeletion}, states)
}

func eventualConsistency(n *tenant) {
	n.start(nil)
	n.injectError("CreateAlias", keyNotFound, 2)
	ciphertext := n.mustWrap("key", true)
	n.injectError("DescribeKey", keyNotFound, 2)
	n.requireError(n.unwrap("key", ciphertext), codes.Unavailable, "yet")
	aged, _ := decodeWrapped(ciphertext)
	aged.KeyCreated = time.Now().Add(-time.Hour).Unix()
	encoded, err := aged.encode()
	require.NoError(n.t, err)
	n.requireError(n.unwrap("key", encoded), codes.FailedPrecondition, "has no key")

	// The name of a secret that was just purged is still taken.
	n.injectError("CreateSecret", invalidRequest, 2)
	require.NoError(n.t, n.put())
	left := n.injectError("GetSecretValue", secretNotFound, 1)
	require.NoError(n.t, n.put())
	require.LessOrEqual(n.t, left.Load(), int32(0), "the write was not read back")
}

func manualEdits(n *tenant) {
	key := n.newKey(&kms.CreateKeyInput{})
	n.start(object{"secrets_kms_key": *key})
	id := aws.String(n.prefix + "/s")
	require.NoError(n.t, n.put())
	described, err := n.secrets.DescribeSecret(n.t.Context(), &secretsmanager.DescribeSecretInput{SecretId: id})
	require.NoError(n.t, err)
	require.Equal(n.t, key, described.KmsKeyId)

	n.ok(n.secrets.PutSecretValue(n.t.Context(), &secretsmanager.PutSecretValueInput{SecretId: id, SecretString: aws.String("typed")}))
	value, err := n.get()
	require.NoError(n.t, err)
	require.Equal(n.t, "typed", value)

	n.ok(n.secrets.DeleteSecret(n.t.Context(), &secretsmanager.DeleteSecretInput{SecretId: id}))
	_, err = n.get()
	n.requireError(err, codes.NotFound, "no secret")
	// AWS refuses to write to a secret that is marked for deletion. Moto does not.
	n.injectError("PutSecretValue", invalidRequest, 1)
	require.NoError(n.t, n.put())
	value, err = n.get()
	require.NoError(n.t, err)
	require.Equal(n.t, "hunter2", value)
}

func profile(n *tenant) {
	file := filepath.Join(n.t.TempDir(), "config")
	require.NoError(n.t, os.WriteFile(file, []byte(`[profile good]
region = eu-west-1
aws_access_key_id = FROMPROFILE
aws_secret_access_key = hunter2
[profile broken]
credential_process = echo hunter2
`), 0o600))
	env := maps.Clone(n.settings["env"].(map[string]string))
	env["AWS_CONFIG_FILE"] = file
	maps.Copy(n.settings, object{"access_key_id": "", "secret_access_key": "", "env": env})
	var signature atomic.Value
	n.relay.SetFault(func(_ http.ResponseWriter, r *http.Request) bool {
		signature.Store(r.Header.Get("Authorization"))
		return false
	})

	n.start(object{"profile": "good", "region": ""})
	ciphertext := n.mustWrap("key", true)
	require.Regexp(n.t, `FROMPROFILE/\d+/eu-west-1/`, fmt.Sprint(signature.Load()))
	n.start(object{"profile": "broken", "region": "eu-west-1"})
	n.requireError(n.unwrap("key", ciphertext), codes.Unavailable, "no credentials")
	n.requireError(n.tryStart(object{"profile": "missing"}), codes.InvalidArgument, "missing")
}

func badSettings(n *tenant) {
	for text, changes := range map[string]object{
		"endpoint must": {"endpoint": "http://me:hunter2@127.0.0.1:1"},
		"set region":    {"region": ""},
		"set both":      {"access_key_id": "", "secret_access_key": "hunter2"},
		"not both":      {"profile": "other"},
		"prefix must":   {"prefix": "a b"},
		"begin with":    {"prefix": "aws"},
		"unknown field": {"bucket": "b"},
	} {
		n.requireError(n.tryStart(changes), codes.InvalidArgument, text)
	}
}
