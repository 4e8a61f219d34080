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

	"github.com/coppice/coppice/internal/mtls"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// startTime is how long an id is held for a node that has joined and not yet reported.
const startTime = 10 * time.Minute

// Issuer has the credentials service certify keys.
type Issuer struct {
	Service  credentialsv1.CertificateServiceClient
	Lifetime time.Duration
}

// For returns what certifies an identity's keys.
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
	if good, err := m.Store.HasJoinToken(ctx, req.GetToken()); err != nil {
		return nil, err
	} else if !good {
		return nil, status.Error(codes.Unauthenticated, "the token has expired or was revoked: `coppice node token` prints a new one")
	}
	// Certificates show it to anybody, and so hold only its digest.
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
	_, noBase := m.Store.Template(ctx, "base")
	joined.HasBase = noBase == nil
	slog.Info("a node joins", "node", req.GetNode())
	return joined, m.Store.PutMember(ctx, req.GetNode(), &recordv1.Member{Enrolment: enrolment, JoinTime: timestamppb.Now()})
}

// checkID refuses the id of a node that may be running sandboxes.
func (m members) checkID(ctx context.Context, node, enrolment string) error {
	if !mtls.NodePattern.MatchString(node) {
		return status.Errorf(codes.InvalidArgument, "%.80q cannot be a node's id: use up to 63 lower-case letters, digits and inner hyphens", node)
	}
	member, err := m.Store.Member(ctx, node)
	if err != nil || member.GetEnrolment() == enrolment {
		return err
	}
	if _, err := m.Fleet.Refresh(ctx); err != nil {
		return err
	}
	_, unheard := m.Fleet.Get(node)
	if m.Fleet.Alive(node) || (unheard != nil && time.Since(member.GetJoinTime().AsTime()) < startTime) {
		return status.Errorf(codes.AlreadyExists, "the fleet has a node %s: set another node.id, or if this host replaces it, run `coppice node rm %[1]s` or wait until it counts as lost", node)
	}
	return nil
}

func (m members) Renew(ctx context.Context, req *nodev1.RenewRequest) (*nodev1.RenewResponse, error) {
	chain, err := m.Issuer.For(mtls.Caller(ctx))(ctx, req.GetPublicKey())
	return &nodev1.RenewResponse{Chain: chain}, err
}
