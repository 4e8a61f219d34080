package mtls

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/retry"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// joinRetryTime is long enough for a scheduler to restart.
const joinRetryTime = 5 * time.Second

// A join token contains the authority's fingerprint, so that a node can verify the
// scheduler before it sends the token.
var tokenPattern = regexp.MustCompile(`^cpj_([0-9a-f]{64})_[A-Z2-7]{26,}$`)

// NewToken returns a token for joining the fleet that issued the certificate.
func (c *Certificate) NewToken() string { return "cpj_" + fingerprint(c.authority) + "_" + rand.Text() }

func fingerprint(authority *x509.Certificate) string {
	return fmt.Sprintf("%x", sha256.Sum256(authority.Raw))
}

// Enrolment is what a node gets for its token.
type Enrolment struct {
	// Certificates holds the content of each role's identity file.
	Certificates map[Role][]byte
	// HasBase says that the fleet has a template "base" for this architecture.
	HasBase bool
}

// Join enrols a node with the schedulers at addresses.
func Join(ctx context.Context, addresses []string, token string, node Identity) (Enrolment, error) {
	parts := tokenPattern.FindStringSubmatch(token)
	if parts == nil {
		return Enrolment{}, errors.New("that is not a join token: `coppice node token` prints one")
	}
	conn, err := dial(pinnedTo(parts[1]), Identity{Role: Scheduler}, addresses)
	if err != nil {
		return Enrolment{}, err
	}
	defer conn.Close()

	request := &nodev1.JoinRequest{Token: token, Node: node.Node, Enrolment: node.Enrolment, Architecture: arch.Native, PublicKeys: map[string][]byte{}}
	certificates := map[Role][]byte{}
	for _, role := range NodeRoles {
		if certificates[role], request.PublicKeys[string(role)], err = newKey(); err != nil {
			return Enrolment{}, err
		}
	}
	var joined *nodev1.JoinResponse
	err = retry.WhileUnavailable(ctx, joinRetryTime, func() (err error) {
		joined, err = nodev1.NewMemberServiceClient(conn).Join(ctx, request)
		return err
	})
	for role, private := range certificates {
		certificates[role] = slices.Concat(joined.GetChains()[string(role)], private)
	}
	return Enrolment{Certificates: certificates, HasBase: joined.GetHasBase()}, err
}

// pinnedTo accepts a server only if its authority has the wanted fingerprint.
func pinnedTo(wanted string) *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS13,
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			chain := state.PeerCertificates
			if len(chain) != 2 || fingerprint(chain[1]) != wanted {
				return errors.New("the server is not of the fleet that made the token")
			}
			roots := x509.NewCertPool()
			roots.AddCert(chain[1])
			_, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, DNSName: Identity{Role: Scheduler}.ServerName()})
			return err
		},
	}
}
