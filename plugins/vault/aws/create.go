package main

import (
	"context"
	"log/slog"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/kms/types"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/vault"
	vaultv1 "github.com/coppice/coppice/proto/coppice/vault/v1"
)

// shortestDeletionWait is the fewest days after which KMS will delete a key.
const shortestDeletionWait = 7

// createKey creates a key and its alias. If several plugins do so at once, the first to set the
// alias wins, and all use its key.
func (v *awsVault) createKey(ctx context.Context, alias string) (*types.KeyMetadata, error) {
	v.creating.Lock()
	defer v.creating.Unlock()
	key, err := v.usableKey(ctx, alias)
	if errorCode(err) != keyNotFound {
		return key, err
	}

	// Finish even if the caller gives up, so that no key is left without an alias.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	created, err := v.kms.CreateKey(ctx, &kms.CreateKeyInput{Description: aws.String(descriptionOf(alias))})
	if err != nil {
		return nil, err
	}
	ours := created.KeyMetadata.KeyId
	pollUntil(ctx, func() bool {
		_, err = v.kms.CreateAlias(ctx, &kms.CreateAliasInput{AliasName: &alias, TargetKeyId: ours})
		return errorCode(err) != keyNotFound
	})
	if code := errorCode(err); err != nil && code != aliasExists {
		// After any other error, the alias may have been set anyway.
		if code == accessDenied || code == limitExceeded {
			v.discard(ctx, ours)
		}
		return nil, err
	}

	// The existing alias may be our own, if the SDK retried the request.
	pollUntil(ctx, func() bool {
		key, err = v.usableKey(ctx, alias)
		return errorCode(err) != keyNotFound
	})
	if err == nil && aws.ToString(key.KeyId) != *ours {
		v.discard(ctx, ours)
	}
	return key, err
}

// DeleteKey schedules the key's deletion, which disables it at once. The alias is deleted last, so
// that a retry still finds the key.
func (v *awsVault) DeleteKey(ctx context.Context, req *vaultv1.DeleteKeyRequest) (*vaultv1.DeleteKeyResponse, error) {
	// This refuses ARNs and aliases, which name keys that Coppice did not create.
	if err := vault.CheckKeyName(req.GetKeyName()); err != nil {
		return nil, err
	}
	alias, err := v.keyID(req.GetKeyName())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	described, err := v.kms.DescribeKey(ctx, &kms.DescribeKeyInput{KeyId: &alias})
	// An operator may have pointed the alias at a key that others use too, so check the
	// description.
	if err == nil && described.KeyMetadata != nil && aws.ToString(described.KeyMetadata.Description) == descriptionOf(alias) &&
		described.KeyMetadata.KeyState != types.KeyStatePendingDeletion {
		_, err = v.kms.ScheduleKeyDeletion(ctx, &kms.ScheduleKeyDeletionInput{KeyId: described.KeyMetadata.KeyId, PendingWindowInDays: aws.Int32(shortestDeletionWait)})
	}
	if err == nil {
		_, err = v.kms.DeleteAlias(ctx, &kms.DeleteAliasInput{AliasName: &alias})
	}
	switch code := errorCode(err); {
	case err == nil || code == keyNotFound:
		return &vaultv1.DeleteKeyResponse{}, nil
	case code == accessDenied:
		return nil, status.Errorf(codes.PermissionDenied, "Coppice may not delete the key %s: %s", alias, describe(err))
	default:
		return nil, toStatus(err)
	}
}

func descriptionOf(alias string) string { return "Wraps Coppice's data keys as " + alias }

// discard deletes a key that was never used.
func (v *awsVault) discard(ctx context.Context, id *string) {
	_, err := v.kms.ScheduleKeyDeletion(ctx, &kms.ScheduleKeyDeletionInput{KeyId: id, PendingWindowInDays: aws.Int32(shortestDeletionWait)})
	if err != nil {
		slog.Warn("delete this unused KMS key by hand", "key", *id, "error", describe(err))
	}
}
