package audit

import (
	"context"
	"crypto/cipher"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/keyring"
	"github.com/coppice/coppice/services/credentials/internal/keys"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// keyFolder is in the vault. Redis picks only among its names, and so cannot point at a
// value that somebody knows.
const keyFolder = "audit-key/"

var chosenKey = database.GlobalKey("audit-key")

// keeper finds the deployment's audit key, and makes it on first use. It is a secret of
// the vault and no data key: nodes can unwrap the operator's, and an organisation can
// revoke its own, which the log must outlast.
type keeper struct {
	db     *database.DB
	vaults *vaults.Pair
	// known lets the log go on while the vault is away.
	known atomic.Pointer[namedKey]
}

type namedKey struct {
	name string
	key  keys.Key
}

// Nothing can be revoked without its record. So that revoking works after a restart while the
// vault is away, the kernel's keyring has a copy of the key until shortly after the service stops.
const keyringLifetime, keyringRenewal = 10 * time.Minute, time.Minute

func keyringName(name string) string { return "coppice-" + name }

func (k *keeper) copyToKeyring() {
	if known := k.known.Load(); known != nil {
		// Where the keyring is barred, a restart waits for the vault.
		_ = keyring.Put(keyringName(known.name), known.key, keyringLifetime)
	}
}

// KeepKeyForRestart renews the keyring's copy of the log's key, until ctx ends.
func (l *Log) KeepKeyForRestart(ctx context.Context) {
	for rpc.Sleep(ctx, keyringRenewal) == nil {
		l.keeper.copyToKeyring()
	}
}

func (k *keeper) root(ctx context.Context) (keys.Key, error) {
	if known := k.known.Load(); known != nil {
		return known.key, nil
	}
	name, err := k.choose(ctx)
	value := &credentialsv1.ChainKeyValue{}
	if err == nil {
		err = k.vaults.Get(ctx, name, value)
	}
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded {
		if value.Key = keyring.Get(keyringName(name), sha256.Size); value.GetKey() != nil {
			err = nil
		}
	}
	if err != nil {
		return nil, explain(err)
	}
	k.known.Store(&namedKey{name, value.GetKey()})
	k.copyToKeyring()
	return value.GetKey(), nil
}

func explain(err error) error {
	if status.Code(err) == codes.NotFound {
		return status.Error(codes.FailedPrecondition, "the audit log's key is not in the vault: "+
			"name the one that has it in credentials.previous_vault and run `coppice vault migrate`")
	}
	return rpc.Wrap(err, "get the audit log's key")
}

// choose returns the key's name. A vault cannot say who wrote first, so Redis picks. A key
// that the vault has is preferred, and so outlives a lost Redis.
func (k *keeper) choose(ctx context.Context) (string, error) {
	const recordField = "record"
	chosen := &credentialsv1.ChainKeyRecord{}
	if found, err := k.db.Read(ctx, chosenKey, recordField, chosen); found != "" || err != nil {
		return keyFolder + chosen.GetId(), err
	}
	names, err := k.vaults.List(ctx, keyFolder)
	if err == nil && len(names) == 0 {
		value := &credentialsv1.ChainKeyValue{Key: make([]byte, sha256.Size)}
		rand.Read(value.Key)
		names = []string{keyFolder + rand.Text()}
		err = k.vaults.Put(ctx, names[0], value)
	}
	if err != nil {
		return "", err
	}
	proposed := slices.Min(names)
	chosen.Id = strings.TrimPrefix(proposed, keyFolder)
	if err := k.db.GetOrCreate(ctx, chosenKey, recordField, chosen); err != nil || keyFolder+chosen.GetId() == proposed {
		return proposed, err
	}
	return keyFolder + chosen.GetId(), k.vaults.Delete(ctx, proposed)
}

// Migrate copies the key to the present vault.
func (l *Log) Migrate(ctx context.Context, tally *vaults.Tally) error {
	name, err := l.keeper.choose(ctx)
	if err != nil {
		return err
	}
	moved, err := l.keeper.vaults.Move(ctx, name)
	tally.Add(moved)
	return explain(err)
}

// chainKey is one organisation's.
type chainKey struct{ secret keys.Key }

func (k *keeper) keyOf(ctx context.Context, org string) (chainKey, error) {
	root, err := k.root(ctx)
	return chainKey{root.Digest("organisation", []byte(org))}, err
}

// link ties an entry to its place, and to all before it.
func (k chainKey) link(carry []byte, sequence uint64, entry *credentialsv1.ChainEntry) []byte {
	covered := binary.BigEndian.AppendUint64(nil, uint64(len(carry)))
	covered = binary.BigEndian.AppendUint64(append(covered, carry...), sequence)
	covered = binary.BigEndian.AppendUint64(covered, uint64(entry.GetWriteMillis()))
	return k.secret.Digest("link", append(covered, entry.GetRecord()...))
}

// carry is what a link passes on to the next. The first has that of no link.
func (k chainKey) carry(link []byte) []byte { return k.secret.Digest("carry", link) }

// box encrypts one segment, and no other.
func (k chainKey) box(segment uint64) (cipher.AEAD, error) {
	return k.secret.Box("segment " + field(segment))
}
