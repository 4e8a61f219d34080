// Package mtls authenticates the services of a fleet to one another with mutual TLS. The
// fleet's own authority issues the certificates, and each names a role and a node.
package mtls

import (
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"regexp"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
)

// Role is the kind of service that a certificate is issued to.
type Role string

// The roles.
const (
	Scheduler   Role = "scheduler"
	Node        Role = "node"
	Gateway     Role = "gateway"
	Snapshotter Role = "snapshotter"
)

// NodeRoles are the services that run on a node's host.
var NodeRoles = []Role{Node, Gateway, Snapshotter}

// NodePattern matches the valid node ids in a fleet, where the id is part of a host name.
var NodePattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// Identity is the subject of a certificate.
type Identity struct {
	Role Role
	// Node and Enrolment are empty for a scheduler.
	Node, Enrolment string
}

// ServerName returns the TLS server name that callers verify. It is never resolved in DNS.
func (i Identity) ServerName() string {
	if i.Node == "" {
		return string(i.Role) + ".coppice.internal"
	}
	return i.Node + "." + string(i.Role) + ".coppice.internal"
}

// Template returns the certificate template for the identity. The issuer sets the validity.
func (i Identity) Template() *x509.Certificate {
	return &x509.Certificate{
		Subject:     pkix.Name{OrganizationalUnit: []string{string(i.Role)}, CommonName: i.Node, SerialNumber: i.Enrolment},
		DNSNames:    []string{i.ServerName()},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
}

func identityIn(certificate *x509.Certificate) Identity {
	subject := certificate.Subject
	if len(subject.OrganizationalUnit) != 1 {
		return Identity{}
	}
	return Identity{Role: Role(subject.OrganizationalUnit[0]), Node: subject.CommonName, Enrolment: subject.SerialNumber}
}

// Caller returns who made an incoming call, or the zero Identity if the caller showed no
// verified certificate.
func Caller(ctx context.Context) Identity {
	if from, ok := peer.FromContext(ctx); ok {
		if secure, ok := from.AuthInfo.(credentials.TLSInfo); ok && len(secure.State.VerifiedChains) > 0 {
			return identityIn(secure.State.VerifiedChains[0][0])
		}
	}
	return Identity{}
}
