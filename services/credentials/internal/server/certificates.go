package server

import (
	"context"
	"crypto/x509"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/mtls"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// certificates implements CertificateService. The scheduler decides who may have a certificate.
type certificates struct {
	credentialsv1.UnimplementedCertificateServiceServer
	*backend
}

func (c certificates) IssueCertificate(ctx context.Context, req *credentialsv1.IssueCertificateRequest) (*credentialsv1.IssueCertificateResponse, error) {
	key, err := x509.ParsePKIXPublicKey(req.GetPublicKey())
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the %s's public key cannot be read: %v", req.GetRole(), err)
	}
	authority, err := c.fleetAuthority.Get(ctx, true)
	if err != nil {
		return nil, err
	}
	issuer, err := certs.ParseAuthority(certs.Pair{Cert: authority.GetCertificatePem(), Key: authority.GetKeyPem()})
	if err != nil {
		return nil, err
	}
	template := mtls.Identity{Role: mtls.Role(req.GetRole()), Node: req.GetNode(), Enrolment: req.GetEnrolment()}.Template()
	template.NotBefore, template.NotAfter = time.Now().Add(-mtls.Backdating), time.Now().Add(req.GetLifetime().AsDuration())
	signed, err := issuer.Sign(template, key)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "certify the %s's key: %v", req.GetRole(), err)
	}
	return &credentialsv1.IssueCertificateResponse{Chain: append(signed, authority.GetCertificatePem()...)}, nil
}
