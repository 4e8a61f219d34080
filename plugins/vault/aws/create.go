package main

import (
	"context"
	"log/slog"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/kms/types"
)

// shortestDeletionWait is the fewest days after which KMS will delete a key.
const shortestDeletionWait = 7

// createKey makes a key and names it. Of several plugins that do so at once, the
// first to set the alias wins, and all use its key.
func (v *awsVault) createKey(ctx context.Context, alias string) (*types.KeyMetadata, error) {
	v.creating.Lock()
	defer v.creating.Unlock()
	key, err := v.usableKey(ctx, alias)
	if errorCode(err) != keyNotFound {
		return key, err
	}

	// A caller who gives up must not leave a key without its name.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	created, err := v.kms.CreateKey(ctx, &kms.CreateKeyInput{Description: aws.String("Wraps Coppice's data keys as " + alias)})
	if err != nil {
		return nil, err
	}
	ours := created.KeyMetadata.KeyId
	until(ctx, func() bool {
		_, err = v.kms.CreateAlias(ctx, &kms.CreateAliasInput{AliasName: &alias, TargetKeyId: ours})
		return errorCode(err) != keyNotFound
	})
	if code := errorCode(err); err != nil && code != aliasExists {
		// After any other error the alias may have been set all the same.
		if code == accessDenied || code == limitExceeded {
			v.discard(ctx, ours)
		}
		return nil, err
	}

	// An alias that exists may be ours too, if the SDK repeated the request.
	until(ctx, func() bool {
		key, err = v.usableKey(ctx, alias)
		return errorCode(err) != keyNotFound
	})
	if err == nil && aws.ToString(key.KeyId) != *ours {
		v.discard(ctx, ours)
	}
	return key, err
}

// discard deletes a key that has wrapped nothing.
func (v *awsVault) discard(ctx context.Context, id *string) {
	_, err := v.kms.ScheduleKeyDeletion(ctx, &kms.ScheduleKeyDeletionInput{KeyId: id, PendingWindowInDays: aws.Int32(shortestDeletionWait)})
	if err != nil {
		slog.Warn("delete this unused KMS key by hand", "key", *id, "error", describe(err))
	}
}
