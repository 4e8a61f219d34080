package nodeapi

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/mtls"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// idReservation is how long an id is reserved for a node that has joined but not yet reported.
const idReservation = 10 * time.Minute

// Issuer gets certificates from the credentials service.
type Issuer struct {
	Service  credentialsv1.CertificateServiceClient
	Lifetime time.Duration
}

// For returns a function that issues certificates for an identity.
func (i Issuer) For(identity mtls.Identity) mtls.Issuer {
	return func(ctx context.Context, publicKey []byte) ([]byte, error) {
		issued, err := i.Service.IssueCertificate(ctx, &credentialsv1.IssueCertificateRequest{
			PublicKey: publicKey, Role: string(identity.Role), Node: identity.Node, Enrolment: identity.Enrolment, Lifetime: durationpb.New(i.Lifetime),
		})
		return issued.GetChain(), err
	}
}

type members struct {
	nodev1.UnimplementedMemberServiceServer
	*Backend
}

func (m members) Join(ctx context.Context, req *nodev1.JoinRequest) (*nodev1.JoinResponse, error) {
	if valid, err := m.Store.Nodes.HasJoinToken(ctx, req.GetToken()); err != nil {
		return nil, err
	} else if !valid {
		return nil, status.Error(codes.Unauthenticated, "the token has expired or was revoked: `coppice node token` prints a new one")
	}
	// Anybody can read a certificate, so it holds only the digest of the enrolment.
	enrolment := fmt.Sprintf("%x", sha256.Sum256([]byte(req.GetEnrolment())))
	if err := m.checkID(ctx, req.GetNode(), enrolment); err != nil {
		return nil, err
	}
	joined := &nodev1.JoinResponse{Chains: map[string][]byte{}}
	for _, role := range mtls.NodeRoles {
		chain, err := m.Issuer.For(mtls.Identity{Role: role, Node: req.GetNode(), Enrolment: enrolment})(ctx, req.GetPublicKeys()[string(role)])
		if err != nil {
			return nil, err
		}
		joined.Chains[string(role)] = chain
	}
	_, baseErr := m.Store.BuiltInTemplate(ctx, arch.Of(req.GetArchitecture()))
	joined.HasBase = baseErr == nil
	slog.Info("a node joins", "node", req.GetNode())
	return joined, m.Store.Nodes.PutMember(ctx, req.GetNode(), &recordv1.Member{Enrolment: enrolment, JoinTime: timestamppb.Now()})
}

// checkID refuses the id of a node that may be running sandboxes.
func (m members) checkID(ctx context.Context, node, enrolment string) error {
	if !mtls.NodePattern.MatchString(node) {
		return status.Errorf(codes.InvalidArgument, "%.80q cannot be a node's id: use up to 63 lower-case letters, digits and inner hyphens", node)
	}
	member, err := m.Store.Nodes.Member(ctx, node)
	if err != nil || member.GetEnrolment() == enrolment {
		return err
	}
	if _, err := m.Fleet.Refresh(ctx); err != nil {
		return err
	}
	_, notReported := m.Fleet.Get(node)
	if m.Fleet.Alive(node) || (notReported != nil && time.Since(member.GetJoinTime().AsTime()) < idReservation) {
		return status.Errorf(codes.AlreadyExists, "the fleet has a node %s: set another node.id, or if this host replaces it, run `coppice node rm %[1]s` or wait until it counts as lost", node)
	}
	return nil
}

func (m members) Renew(ctx context.Context, req *nodev1.RenewRequest) (*nodev1.RenewResponse, error) {
	chain, err := m.Issuer.For(mtls.Caller(ctx))(ctx, req.GetPublicKey())
	return &nodev1.RenewResponse{Chain: chain}, err
}
