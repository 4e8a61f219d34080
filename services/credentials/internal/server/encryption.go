package server

import (
	"context"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// encryption implements the calls of EncryptionService that change a key. It only starts each change: the
// scheduler completes it, because it can reach the bucket, and fills in the response.
type encryption struct {
	coppicev1.UnimplementedEncryptionServiceServer
	*backend
}

func (e encryption) SetEncryptionKey(ctx context.Context, req *coppicev1.SetEncryptionKeyRequest) (*coppicev1.SetEncryptionKeyResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return &coppicev1.SetEncryptionKeyResponse{}, e.ownKeys.Set(ctx, org, req)
}

func (e encryption) RotateEncryptionKey(ctx context.Context, req *coppicev1.RotateEncryptionKeyRequest) (*coppicev1.RotateEncryptionKeyResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return &coppicev1.RotateEncryptionKeyResponse{}, e.ownKeys.Rotate(ctx, org, req)
}

func (e encryption) UnsetEncryptionKey(ctx context.Context, req *coppicev1.UnsetEncryptionKeyRequest) (*coppicev1.UnsetEncryptionKeyResponse, error) {
	org, err := organisation(ctx)
	if err != nil {
		return nil, err
	}
	return &coppicev1.UnsetEncryptionKeyResponse{}, e.ownKeys.Unset(ctx, org, req)
}
