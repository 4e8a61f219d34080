package auditlog

import (
	"context"
	"crypto/cipher"
	"encoding/binary"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/symkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// keyCache fetches the deployment's audit key once. The key never changes, so the log keeps
// working while the credentials service or the vault is unavailable.
type keyCache struct {
	service credentialsv1.RecordKeyServiceClient
	key     atomic.Pointer[symkey.Key]
}

func (c *keyCache) root(ctx context.Context) (symkey.Key, error) {
	if key := c.key.Load(); key != nil {
		return *key, nil
	}
	response, err := c.service.GetAuditKey(ctx, &credentialsv1.GetAuditKeyRequest{})
	if err != nil {
		return nil, rpc.Wrap(err, "get the audit log's key")
	}
	key := symkey.Key(response.GetKey())
	if len(key) != symkey.Size {
		return nil, status.Error(codes.DataLoss, "the audit log's key in the vault is damaged: restore it from a backup")
	}
	c.key.Store(&key)
	return key, nil
}

func (c *keyCache) forOrganisation(ctx context.Context, org string) (chainKey, error) {
	root, err := c.root(ctx)
	return chainKey{root.MAC("organisation", []byte(org))}, err
}

// chainKey is the key of one organisation's log.
type chainKey struct{ secret symkey.Key }

// link authenticates an entry, its sequence number and, through carry, all earlier entries.
func (k chainKey) link(carry []byte, sequence uint64, entry *recordv1.AuditEntry) []byte {
	covered := binary.BigEndian.AppendUint64(nil, uint64(len(carry)))
	covered = binary.BigEndian.AppendUint64(append(covered, carry...), sequence)
	covered = binary.BigEndian.AppendUint64(covered, uint64(entry.GetWriteMillis()))
	return k.secret.MAC("link", append(covered, entry.GetRecord()...))
}

// carry is the value that a link contributes to the next one. The first entry uses carry(nil).
func (k chainKey) carry(link []byte) []byte { return k.secret.MAC("carry", link) }

// segmentCipher has a different key for each segment, so that segments cannot be swapped.
func (k chainKey) segmentCipher(segment uint64) (cipher.AEAD, error) {
	return k.secret.Derive("segment " + field(segment)).AEAD()
}
