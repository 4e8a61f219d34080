// Package notes is an encrypted key-value store in Redis for small values, such as login cookies. Each
// lineage of sessions has its own notes. Names and values are protected by keys from the credentials
// service, so Redis sees neither, and revoking an organisation's key makes its notes unreadable.
package notes

import (
	"context"
	"crypto/cipher"
	_ "embed"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/symkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

const (
	maxKey   = 512
	maxValue = 16 << 10
	maxNotes = 100_000
	maxBytes = 32 << 20

	day = 24 * time.Hour
	// ttl is 400 days plus one, so that reads need to renew it only once a day.
	ttl = 401 * day
)

//go:embed put.lua
var putSource string

var putScript = redis.NewScript(putSource)

var getScript = redis.NewScript(`
if redis.call('TTL', KEYS[1]) < ARGV[2] - ARGV[3] then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
return redis.call('HGET', KEYS[1], ARGV[1])`)

// Store holds the notes of all lineages. It implements NoteService, and trusts the subject of
// each request.
type Store struct {
	gatewayv1.UnimplementedNoteServiceServer
	DB   *database.DB
	Keys credentialsv1.RecordKeyServiceClient
}

// location is a note's hash and field in Redis, with the cipher of its value.
type location struct {
	hash, field string
	aead        cipher.AEAD
}

func (s Store) locate(ctx context.Context, subject *credentialsv1.Subject, name string, options ...grpc.CallOption) (location, error) {
	org, lineage := subject.GetOrganisation(), subject.GetLineageId()
	if lineage == "" || len(name) > maxKey {
		return location{}, status.Errorf(codes.InvalidArgument, "a note needs a lineage, and a key of at most %d bytes", maxKey)
	}
	key, err := s.Keys.GetNoteKey(ctx, &credentialsv1.GetNoteKeyRequest{Organisation: org, LineageId: lineage, Name: name}, options...)
	if err != nil {
		return location{}, err
	}
	l := location{hash: database.OrgKey(org, "notes", key.GetLineageDigest()), field: key.GetNameDigest()}
	l.aead, err = symkey.Key(key.GetKey()).AEAD()
	return l, err
}

func (l location) decrypt(data string) ([]byte, error) {
	note := &recordv1.Note{}
	if err := record.Unmarshal([]byte(data), note); err != nil {
		return nil, err
	}
	value, err := l.aead.Open(nil, nil, note.GetSealed(), nil)
	if err != nil {
		return nil, status.Error(codes.DataLoss, "the note is damaged")
	}
	return value, nil
}

// PutNote writes a note, and returns the value that is then stored.
func (s Store) PutNote(ctx context.Context, req *gatewayv1.PutNoteRequest) (*gatewayv1.PutNoteResponse, error) {
	if len(req.GetValue()) > maxValue {
		return nil, status.Errorf(codes.InvalidArgument, "a note has at most %d bytes", maxValue)
	}
	l, err := s.locate(ctx, req.GetSubject(), req.GetKey())
	if err != nil {
		return nil, err
	}
	note, err := record.Marshal(&recordv1.Note{Sealed: l.aead.Seal(nil, nil, req.GetValue(), nil)})
	if err != nil {
		return nil, err
	}
	data, err := database.Get(ctx, func() (string, error) {
		return putScript.Run(ctx, s.DB.Redis, []string{l.hash}, l.field, note, req.GetIfAbsent(), maxNotes, maxBytes, ttl.Seconds()).Text()
	})
	if err != nil {
		return nil, err
	}
	if data == "" {
		return nil, status.Errorf(codes.ResourceExhausted, "this session and its forks have reached their limit of %d notes or %d MiB: create a new session", maxNotes, maxBytes>>20)
	}
	value, err := l.decrypt(data)
	return &gatewayv1.PutNoteResponse{Value: value}, err
}

// GetNote reads a note. It waits for a credentials service that is restarting.
func (s Store) GetNote(ctx context.Context, req *gatewayv1.GetNoteRequest) (*gatewayv1.GetNoteResponse, error) {
	l, err := s.locate(ctx, req.GetSubject(), req.GetKey(), grpc.WaitForReady(true))
	if err != nil {
		return nil, err
	}
	data, err := database.Get(ctx, func() (string, error) {
		return getScript.Run(ctx, s.DB.Redis, []string{l.hash}, l.field, ttl.Seconds(), day.Seconds()).Text()
	})
	if err != nil {
		return nil, err
	}
	if data == "" {
		return nil, status.Error(codes.NotFound, "there is no such note")
	}
	value, err := l.decrypt(data)
	return &gatewayv1.GetNoteResponse{Value: value}, err
}
