package main

import (
	"context"
	"regexp"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/arn"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/kms/types"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// propagationTime is how long after a key's creation "not found" is treated as a delay in KMS, and
// not as a deletion.
const propagationTime = 5 * time.Minute

// nativeKeyName matches a key's ARN, an alias and an alias's ARN.
var nativeKeyName = regexp.MustCompile(`^(arn:aws[a-z-]{0,20}:kms:[a-z0-9-]{1,40}:\d{12}:(key|alias)|alias)/[\w/-]{1,250}$`)

func (v *awsVault) keyID(name string) (string, error) {
	if nativeKeyName.MatchString(name) {
		return name, nil
	}
	return "alias/" + v.Prefix + "/" + name, vault.CheckKeyName(name)
}

// inRegionOf sends a request to the key's own region, if its id names one.
func inRegionOf(id string) func(*kms.Options) {
	return func(options *kms.Options) {
		if parsed, err := arn.Parse(id); err == nil {
			options.Region = parsed.Region
		}
	}
}

func (v *awsVault) WrapKey(ctx context.Context, req *vaultv1.WrapKeyRequest) (*vaultv1.WrapKeyResponse, error) {
	id, err := v.keyID(req.GetKeyName())
	if err != nil {
		return nil, err
	}
	if err := vault.CheckSize(req.GetPlaintext(), vault.MaxDataKeySize); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	key, err := v.usableKey(ctx, id)
	if errorCode(err) == keyNotFound && req.GetCreateKey() && id != req.GetKeyName() {
		if key, err = v.createKey(ctx, id); err != nil {
			return nil, toStatus(err)
		}
	}
	if err != nil {
		return nil, keyError(id, time.Time{}, err)
	}
	created := aws.ToTime(key.CreationDate)
	encrypted, err := v.kms.Encrypt(ctx, &kms.EncryptInput{
		KeyId:             key.Arn,
		Plaintext:         req.GetPlaintext(),
		EncryptionContext: encryptionContext(req.GetKeyName(), req.GetContext()),
	}, inRegionOf(*key.Arn))
	if err != nil {
		return nil, keyError(id, created, err)
	}
	ciphertext, err := wrapped{KeyName: req.GetKeyName(), KeyARN: *key.Arn, KeyCreated: created.Unix(), Blob: encrypted.CiphertextBlob}.encode()
	return &vaultv1.WrapKeyResponse{Ciphertext: ciphertext}, err
}

func (v *awsVault) UnwrapKey(ctx context.Context, req *vaultv1.UnwrapKeyRequest) (*vaultv1.UnwrapKeyResponse, error) {
	id, err := v.keyID(req.GetKeyName())
	if err != nil {
		return nil, err
	}
	sealed, format := decodeWrapped(req.GetCiphertext())
	if format == 0 {
		return nil, damaged(id)
	} else if format > wrappedFormat {
		return nil, status.Errorf(codes.Unimplemented, "what %s has wrapped has format %d, and this plugin reads %d: upgrade Coppice", id, format, wrappedFormat)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var created time.Time
	if sealed.KeyName == req.GetKeyName() {
		created = time.Unix(sealed.KeyCreated, 0)
	}
	oldARN, _ := arn.Parse(sealed.KeyARN)
	if !arn.IsARN(id) && sealed.KeyName == req.GetKeyName() && oldARN.Region != v.Region {
		return nil, status.Errorf(codes.Unavailable, "the key %s is in the region %.40q, but the plugin's region is %q: set it back", id, oldARN.Region, v.Region)
	}
	key, err := v.usableKey(ctx, id)
	if err != nil {
		return nil, keyError(id, created, err)
	}

	// An alias may have moved to a newer key in the same account. A key in any other account could
	// belong to an attacker, who could then choose the data key.
	newARN, _ := arn.Parse(*key.Arn)
	if newARN.Resource = oldARN.Resource; sealed.KeyName != req.GetKeyName() || newARN != oldARN {
		return nil, damaged(id)
	}
	if sealed.KeyARN != *key.Arn {
		if _, err := v.usableKey(ctx, sealed.KeyARN); err != nil {
			return nil, keyError(sealed.KeyARN, created, err)
		}
	}
	decrypted, err := v.kms.Decrypt(ctx, &kms.DecryptInput{
		KeyId:             &sealed.KeyARN,
		CiphertextBlob:    sealed.Blob,
		EncryptionContext: encryptionContext(req.GetKeyName(), req.GetContext()),
	}, inRegionOf(sealed.KeyARN))
	if err != nil {
		return nil, keyError(id, created, err)
	}
	return &vaultv1.UnwrapKeyResponse{Plaintext: decrypted.Plaintext}, nil
}

// usableKey checks the key's state. Encrypt and Decrypt return the same error for a key that is
// pending deletion and for an unreachable custom key store.
func (v *awsVault) usableKey(ctx context.Context, id string) (*types.KeyMetadata, error) {
	described, err := v.kms.DescribeKey(ctx, &kms.DescribeKeyInput{KeyId: &id}, inRegionOf(id))
	if err != nil {
		return nil, err
	}
	key := described.KeyMetadata
	if key == nil || key.Arn == nil {
		return nil, status.Error(codes.Unavailable, "the answer of AWS KMS has no key: check endpoint")
	}
	switch key.KeyState {
	case types.KeyStateEnabled, types.KeyStateUpdating:
	case types.KeyStateDisabled, types.KeyStatePendingDeletion, types.KeyStatePendingReplicaDeletion, types.KeyStatePendingImport:
		return nil, revoked(vaultv1.Cause_CAUSE_DISABLED, "the key %s is in the state %s: enable it again in AWS KMS", id, key.KeyState)
	default:
		return nil, status.Errorf(codes.Unavailable, "the key %s is in the state %.40q", id, key.KeyState)
	}
	if key.KeySpec != types.KeySpecSymmetricDefault {
		return nil, status.Errorf(codes.InvalidArgument, "the key %s cannot wrap data keys: use a symmetric encryption key", id)
	}
	return key, nil
}

// keyError reports a key as revoked only if KMS says so. KMS returns "access denied" only to an
// authenticated caller: bad or expired credentials have other codes.
func keyError(id string, created time.Time, err error) error {
	switch errorCode(err) {
	case keyNotFound:
		if time.Since(created).Abs() < propagationTime {
			return status.Errorf(codes.Unavailable, "AWS KMS cannot find the new key %s yet: try again", id)
		}
		return revoked(vaultv1.Cause_CAUSE_ABSENT, "AWS KMS has no key %s: check the name, or point the alias at its key again", id)
	case keyDisabled:
		return revoked(vaultv1.Cause_CAUSE_DISABLED, "the key %s is disabled: enable it again in AWS KMS", id)
	case accessDenied:
		return revoked(vaultv1.Cause_CAUSE_DENIED, "the key %s is denied to Coppice: allow it again in the key's policy: %s", id, describe(err))
	case invalidCiphertext, incorrectKey:
		return damaged(id)
	}
	return toStatus(err)
}

func revoked(cause vaultv1.Cause, format string, args ...any) error {
	return vault.Because(cause, status.Errorf(codes.FailedPrecondition, format, args...))
}

func damaged(id string) error {
	return status.Errorf(codes.DataLoss, "the wrapped key is damaged, or was not wrapped under %s for this purpose", id)
}
