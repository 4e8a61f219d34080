// Package mtls is how the services of a fleet know one another across hosts: by
// certificates of the fleet's own authority, which name a role and a node.
package mtls

import (
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"regexp"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
)

// Role is which service a certificate is for.
type Role string

// The roles.
const (
	Scheduler   Role = "scheduler"
	Node        Role = "node"
	Gateway     Role = "gateway"
	Snapshotter Role = "snapshotter"
)

// NodeRoles are those of a node's host.
var NodeRoles = []Role{Node, Gateway, Snapshotter}

// NodePattern is what a node's id must be in a fleet, where it is part of a host name.
var NodePattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// Identity is whom a certificate names.
type Identity struct {
	Role Role
	// Node and Enrolment are empty for a scheduler.
	Node, Enrolment string
}

// ServerName is what a caller verifies. It is never looked up.
func (i Identity) ServerName() string {
	if i.Node == "" {
		return string(i.Role) + ".coppice.internal"
	}
	return i.Node + "." + string(i.Role) + ".coppice.internal"
}

// Template is a certificate for the identity, but for its dates.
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

// Caller is who made an incoming call. It is zero without a verified certificate.
func Caller(ctx context.Context) Identity {
	if from, ok := peer.FromContext(ctx); ok {
		if secure, ok := from.AuthInfo.(credentials.TLSInfo); ok && len(secure.State.VerifiedChains) > 0 {
			return identityIn(secure.State.VerifiedChains[0][0])
		}
	}
	return Identity{}
}
