// Package authority keeps the certificate authorities: the one that sandboxes trust,
// and the one that a fleet's services do.
package authority

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

const (
	// years is long because suspended sessions hold the certificate in memory.
	years = 30
	// slack allows for guests whose clocks are behind.
	slack = 48 * time.Hour

	recordField = "record"
)

// Kind is which authority.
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

// Keeper finds the authority, and makes it on first use. A vault cannot say who
// wrote first, so each writer uses a name of its own and Redis picks one.
type Keeper struct {
	Kind
	DB     *database.DB
	Vaults *vaults.Pair
}

// Get returns the authority. Its certificate alone needs no vault.
func (k Keeper) Get(ctx context.Context, withKey bool) (*credentialsv1.GetAuthorityResponse, error) {
	chosen, err := k.choose(ctx)
	if err != nil || !withKey {
		return &credentialsv1.GetAuthorityResponse{CertificatePem: chosen.GetCertificatePem()}, err
	}
	value := &credentialsv1.AuthorityValue{}
	if err := k.Vaults.Get(ctx, chosen.GetName(), value); err != nil {
		return nil, explain(err)
	}
	return &credentialsv1.GetAuthorityResponse{CertificatePem: value.GetCertificatePem(), KeyPem: value.GetKeyPem()}, nil
}

// Migrate copies the authority to the present vault.
func (k Keeper) Migrate(ctx context.Context, tally *vaults.Tally) error {
	// One machine has no use for a fleet's.
	if found, err := k.DB.Field(ctx, k.key(), recordField); err != nil || (found == "" && k.Kind == Fleet) {
		return err
	}
	chosen, err := k.choose(ctx)
	if err != nil {
		return err
	}
	moved, err := k.Vaults.Move(ctx, chosen.GetName())
	tally.Add(moved)
	return explain(err)
}

func explain(err error) error {
	if status.Code(err) == codes.NotFound {
		return status.Error(codes.FailedPrecondition, "the certificate authority is not in the vault: "+
			"name the one that has it in credentials.previous_vault and run `coppice vault migrate`")
	}
	return err
}

func (k Keeper) choose(ctx context.Context) (*credentialsv1.AuthorityRecord, error) {
	chosen := &credentialsv1.AuthorityRecord{}
	if found, err := k.DB.Read(ctx, k.key(), recordField, chosen); found != "" || err != nil {
		return chosen, err
	}
	name, value, err := k.propose(ctx)
	if err != nil {
		return nil, err
	}
	chosen.Name, chosen.CertificatePem = name, value.GetCertificatePem()
	if err := k.DB.GetOrCreate(ctx, k.key(), recordField, chosen); err != nil || chosen.GetName() == name {
		return chosen, err
	}
	return chosen, k.Vaults.Delete(ctx, name)
}

// propose prefers an authority that the vault has, which so outlives a lost Redis.
func (k Keeper) propose(ctx context.Context) (string, *credentialsv1.AuthorityValue, error) {
	names, err := k.Vaults.List(ctx, k.name+"/")
	if err != nil {
		return "", nil, err
	}
	slices.Sort(names)
	for _, name := range names {
		value := &credentialsv1.AuthorityValue{}
		if err := k.Vaults.Get(ctx, name, value); status.Code(err) != codes.NotFound {
			return name, value, err
		}
	}
	id := rand.Text()
	value, err := generate(k.title + " " + id[:8])
	if err != nil {
		return "", nil, err
	}
	return k.name + "/" + id, value, k.Vaults.Put(ctx, k.name+"/"+id, value)
}

// generate makes an authority. The label tells deployments apart in a trust store.
func generate(label string) (*credentialsv1.AuthorityValue, error) {
	pair, err := certs.SelfSign(&x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"Coppice"}, CommonName: label},
		NotBefore:             time.Now().Add(-slack),
		NotAfter:              time.Now().AddDate(years, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	})
	return &credentialsv1.AuthorityValue{CertificatePem: pair.Cert, KeyPem: pair.Key}, err
}
