// Package notes keeps gateways' small values for a lineage in Redis, which sees
// neither their keys nor their content.
package notes

import (
	"context"
	"crypto/cipher"
	_ "embed"
	"encoding/hex"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
)

const (
	maxKey   = 512
	maxValue = 16 << 10
	maxNotes = 100_000
	maxBytes = 32 << 20

	day = 24 * time.Hour
	// kept has a day to spare, so that only one read in a day costs a write.
	kept = 401 * day
)

//go:embed put.lua
var putSource string

var putScript = redis.NewScript(putSource)

var getScript = redis.NewScript(`
if redis.call('TTL', KEYS[1]) < ARGV[2] - ARGV[3] then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
return redis.call('HGET', KEYS[1], ARGV[1])`)

// Book is the notes of all lineages.
type Book struct {
	DB   *database.DB
	Ring *keys.Ring
}

// place is where one note is kept, and what encrypts it there.
type place struct {
	hash, field string
	box         cipher.AEAD
}

func (b Book) locate(ctx context.Context, subject *credentialsv1.Subject, name string) (place, error) {
	org, lineage := subject.GetOrganisation(), subject.GetLineageId()
	if lineage == "" || len(name) > maxKey {
		return place{}, status.Errorf(codes.InvalidArgument, "a note needs a lineage, and a key of at most %d bytes", maxKey)
	}
	key, err := b.Ring.Key(ctx, org)
	if err != nil {
		return place{}, err
	}
	hide := func(text string) string { return hex.EncodeToString(key.Digest("note", []byte(text))[:16]) }
	p := place{hash: database.OrgKey(org, "notes", hide(lineage)), field: hide(lineage + "/" + name)}
	p.box, err = key.Box("note " + p.field)
	return p, err
}

func (p place) open(data string) ([]byte, error) {
	note := &credentialsv1.NoteRecord{}
	if err := record.Unmarshal([]byte(data), note); err != nil {
		return nil, err
	}
	value, err := p.box.Open(nil, nil, note.GetSealed(), nil)
	if err != nil {
		return nil, status.Error(codes.DataLoss, "the note is damaged")
	}
	return value, nil
}

// Put keeps a note, and returns the value that is then kept.
func (b Book) Put(ctx context.Context, req *credentialsv1.PutNoteRequest) ([]byte, error) {
	if len(req.GetValue()) > maxValue {
		return nil, status.Errorf(codes.InvalidArgument, "a note has at most %d bytes", maxValue)
	}
	p, err := b.locate(ctx, req.GetSubject(), req.GetKey())
	if err != nil {
		return nil, err
	}
	note, err := record.Marshal(&credentialsv1.NoteRecord{Sealed: p.box.Seal(nil, nil, req.GetValue(), nil)})
	if err != nil {
		return nil, err
	}
	data, err := database.Get(ctx, func() (string, error) {
		return putScript.Run(ctx, b.DB.Redis, []string{p.hash}, p.field, note, req.GetIfAbsent(), maxNotes, maxBytes, kept.Seconds()).Text()
	})
	if err != nil {
		return nil, err
	}
	if data == "" {
		return nil, status.Errorf(codes.ResourceExhausted, "this line of forks has its %d notes or %d MiB: create a new session", maxNotes, maxBytes>>20)
	}
	return p.open(data)
}

// Get reads a note.
func (b Book) Get(ctx context.Context, req *credentialsv1.GetNoteRequest) ([]byte, error) {
	p, err := b.locate(ctx, req.GetSubject(), req.GetKey())
	if err != nil {
		return nil, err
	}
	data, err := database.Get(ctx, func() (string, error) {
		return getScript.Run(ctx, b.DB.Redis, []string{p.hash}, p.field, kept.Seconds(), day.Seconds()).Text()
	})
	if err != nil {
		return nil, err
	}
	if data == "" {
		return nil, status.Error(codes.NotFound, "there is no such note")
	}
	return p.open(data)
}
