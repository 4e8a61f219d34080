package server

import (
	"context"
	"encoding/hex"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
)

// keyService implements KeyService.
type keyService struct {
	*keys.Wrapper
	*backend
}

func (k keyService) EraseOrganisation(ctx context.Context, req *credentialsv1.EraseOrganisationRequest) (*credentialsv1.EraseOrganisationResponse, error) {
	org := req.GetOrganisation()
	if err := database.CheckOrganisation(org); err != nil {
		return nil, err
	}
	defer k.evict(org)
	for _, erase := range []func(context.Context, string) error{k.ownKeys.Erase, k.secrets.Erase, k.dataKeys.Erase} {
		if err := erase(ctx, org); err != nil {
			return nil, err
		}
	}
	return &credentialsv1.EraseOrganisationResponse{}, nil
}

// recordKeys implements RecordKeyService.
type recordKeys struct {
	credentialsv1.UnimplementedRecordKeyServiceServer
	*backend
}

func (r recordKeys) GetAuditKey(ctx context.Context, _ *credentialsv1.GetAuditKeyRequest) (*credentialsv1.GetAuditKeyResponse, error) {
	key, err := r.auditKey.Get(ctx)
	return &credentialsv1.GetAuditKeyResponse{Key: key}, err
}

// GetNoteKey returns only derived values, because the data key also encrypts secrets.
func (r recordKeys) GetNoteKey(ctx context.Context, req *credentialsv1.GetNoteKeyRequest) (*credentialsv1.GetNoteKeyResponse, error) {
	if err := database.CheckOrganisation(req.GetOrganisation()); err != nil {
		return nil, err
	}
	key, err := r.dataKeys.Get(ctx, req.GetOrganisation())
	if err != nil {
		return nil, err
	}
	digest := func(text string) string { return hex.EncodeToString(key.MAC("note", []byte(text))[:16]) }
	name := digest(req.GetLineageId() + "/" + req.GetName())
	return &credentialsv1.GetNoteKeyResponse{LineageDigest: digest(req.GetLineageId()), NameDigest: name, Key: key.Derive("note " + name)}, nil
}
