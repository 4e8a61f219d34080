package api

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// encryptionService forwards each key change to the credentials service, and then rewraps the
// data keys.
type encryptionService struct {
	coppicev1.UnimplementedEncryptionServiceServer
	*Backend
}

func (e encryptionService) describe(ctx context.Context) (*coppicev1.Encryption, error) {
	key, err := e.Revocations.Read(ctx, organisation(ctx))
	if err != nil {
		return nil, err
	}
	key.Encryption.UnclearedNodes = uint32(len(e.Revocations.UnpurgedNodes(key)))
	return key.GetEncryption(), nil
}

// changeKey forwards a request, and returns the status once the data keys are rewrapped.
func changeKey[Response any](ctx context.Context, e encryptionService, req proto.Message) (*coppicev1.Encryption, error) {
	if _, err := forward[Response](ctx, e.Backend, req); err != nil {
		return nil, err
	}
	if err := e.Revocations.Rewrap(ctx, organisation(ctx)); err != nil {
		return nil, status.Errorf(codes.Aborted, "the key was changed, but some data keys are not rewrapped yet; Coppice will keep trying: %s", status.Convert(err).Message())
	}
	return e.describe(ctx)
}

func (e encryptionService) GetEncryption(ctx context.Context, _ *coppicev1.GetEncryptionRequest) (*coppicev1.GetEncryptionResponse, error) {
	described, err := e.describe(ctx)
	return &coppicev1.GetEncryptionResponse{Encryption: described}, err
}

func (e encryptionService) SetEncryptionKey(ctx context.Context, req *coppicev1.SetEncryptionKeyRequest) (*coppicev1.SetEncryptionKeyResponse, error) {
	described, err := changeKey[coppicev1.SetEncryptionKeyResponse](ctx, e, req)
	return &coppicev1.SetEncryptionKeyResponse{Encryption: described}, err
}

func (e encryptionService) RotateEncryptionKey(ctx context.Context, req *coppicev1.RotateEncryptionKeyRequest) (*coppicev1.RotateEncryptionKeyResponse, error) {
	described, err := changeKey[coppicev1.RotateEncryptionKeyResponse](ctx, e, req)
	return &coppicev1.RotateEncryptionKeyResponse{Encryption: described}, err
}

func (e encryptionService) UnsetEncryptionKey(ctx context.Context, req *coppicev1.UnsetEncryptionKeyRequest) (*coppicev1.UnsetEncryptionKeyResponse, error) {
	described, err := changeKey[coppicev1.UnsetEncryptionKeyResponse](ctx, e, req)
	return &coppicev1.UnsetEncryptionKeyResponse{Encryption: described}, err
}
