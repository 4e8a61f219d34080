// Package authority stores the two certificate authorities: the one that sandboxes trust, and the one that
// a fleet's services trust.
package authority

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	// validYears is long because suspended sessions hold the certificate in memory.
	validYears = 30
	// backdating allows for guests whose clocks are behind.
	backdating = 48 * time.Hour

	recordField = "record"
)

// Kind identifies one of the authorities.
type Kind struct {
	// name is its key in Redis, and its folder in the vault.
	name  string
	title string
}

// The kinds.
var (
	Gateway = Kind{"authority", "Coppice gateway"}
	Fleet   = Kind{"fleet-authority", "Coppice fleet"}
)

func (k Kind) key() string { return database.GlobalKey(k.name) }

// Store holds an authority, and creates it on first use.
type Store struct {
	Kind
	DB     *database.DB
	Vaults *vaults.Pair
}

// Get returns the authority. Without the key, it does not need the vault.
func (s Store) Get(ctx context.Context, withKey bool) (*credentialsv1.GetAuthorityResponse, error) {
	chosen, err := s.choose(ctx)
	if err != nil || !withKey {
		return &credentialsv1.GetAuthorityResponse{CertificatePem: chosen.GetCertificatePem()}, err
	}
	value := &credentialsv1.AuthorityValue{}
	if err := s.Vaults.Get(ctx, chosen.GetName(), value); err != nil {
		return nil, explainNotFound(err)
	}
	s.Vaults.TrySaveChoice(ctx, chosen.GetName())
	return &credentialsv1.GetAuthorityResponse{CertificatePem: value.GetCertificatePem(), KeyPem: value.GetKeyPem()}, nil
}

// Migrate copies the authority to the current vault.
func (s Store) Migrate(ctx context.Context, tally *vaults.Tally) error {
	// Do not create a fleet's authority for a deployment that has none.
	if found, err := s.DB.Field(ctx, s.key(), recordField); err != nil || (found == "" && s.Kind == Fleet) {
		return err
	}
	chosen, err := s.choose(ctx)
	if err != nil {
		return err
	}
	return explainNotFound(s.Vaults.CopyChosen(ctx, chosen.GetName(), tally))
}

func explainNotFound(err error) error {
	if status.Code(err) == codes.NotFound {
		return status.Error(codes.FailedPrecondition, "the certificate authority is not in the vault: "+
			"name the vault that has it in credentials.previous_vault and run `coppice vault migrate`")
	}
	return err
}

func (s Store) choose(ctx context.Context) (*credentialsv1.AuthorityRecord, error) {
	chosen := &credentialsv1.AuthorityRecord{}
	if found, err := s.DB.Read(ctx, s.key(), recordField, chosen); found != "" || err != nil {
		return chosen, err
	}
	name, value, err := s.propose(ctx)
	if err != nil {
		return nil, err
	}
	chosen.Name, chosen.CertificatePem = name, value.GetCertificatePem()
	if err := s.DB.GetOrCreate(ctx, s.key(), recordField, chosen); err != nil || chosen.GetName() == name {
		return chosen, err
	}
	return chosen, s.Vaults.Delete(ctx, name)
}

// propose returns an authority that is already in the vault, so that it survives the loss of Redis.
// Otherwise it creates one.
func (s Store) propose(ctx context.Context) (string, *credentialsv1.AuthorityValue, error) {
	names, err := s.Vaults.Candidates(ctx, s.name)
	if err != nil {
		return "", nil, err
	}
	for _, name := range names {
		value := &credentialsv1.AuthorityValue{}
		if err := s.Vaults.Get(ctx, name, value); status.Code(err) != codes.NotFound {
			return name, value, err
		}
	}
	id := rand.Text()
	value, err := generate(s.title + " " + id[:8])
	if err != nil {
		return "", nil, err
	}
	return s.name + "/" + id, value, s.Vaults.Put(ctx, s.name+"/"+id, value)
}

// generate makes an authority. The label tells deployments apart in a trust store.
func generate(label string) (*credentialsv1.AuthorityValue, error) {
	pair, err := certs.SelfSign(&x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"Coppice"}, CommonName: label},
		NotBefore:             time.Now().Add(-backdating),
		NotAfter:              time.Now().AddDate(validYears, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	})
	return &credentialsv1.AuthorityValue{CertificatePem: pair.Cert, KeyPem: pair.Key}, err
}
