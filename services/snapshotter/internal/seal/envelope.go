// Package seal checksums and encrypts what goes into the bucket.
package seal

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
)

// An object consists of the magic string, a version, an Envelope and a checksum. Later versions
// may change only the Envelope, so that a reader can tell damage from a newer format.
const (
	magic    = "coppice"
	version  = 1
	saltSize = 16
)

// Damaged is the error for an object that is not as it was written.
func Damaged(key, how string) error {
	return status.Errorf(codes.DataLoss, "the stored object %s %s: restore it from a backup of the storage, or use another snapshot", key, how)
}

// IsDamaged reports whether err says that stored data is lost.
func IsDamaged(err error) bool {
	return status.Code(err) == codes.DataLoss
}

// Encode returns the object to store at key, for a message that needs no encryption.
func Encode(key string, public proto.Message) ([]byte, error) {
	body, err := proto.Marshal(public)
	if err != nil {
		return nil, err
	}
	return frame(key, &storedv1.Envelope{Clear: body})
}

// Decode checks the object that was at key, and reads its clear part.
func Decode(key string, object []byte, public proto.Message) error {
	_, err := unframe(key, object, public)
	return err
}

// Encode returns the object to put at key. public may be nil.
func (k *Key) Encode(key string, public, secret proto.Message) ([]byte, error) {
	body, err := proto.Marshal(public)
	if err != nil {
		return nil, err
	}
	plaintext, err := proto.Marshal(secret)
	if err != nil {
		return nil, err
	}
	salt := make([]byte, saltSize)
	rand.Read(salt)
	sealed := k.cipherFor(salt, key).Seal(nil, 0, plaintext, body)
	return frame(key, &storedv1.Envelope{Clear: body, Salt: salt, Sealed: sealed})
}

// Decode checks the object that was at key, and reads both parts. public may be nil.
func (k *Key) Decode(key string, object []byte, public, secret proto.Message) error {
	envelope, err := unframe(key, object, public)
	if err != nil {
		return err
	}
	plaintext, err := k.cipherFor(envelope.GetSalt(), key).Open(nil, 0, envelope.GetSealed(), envelope.GetClear())
	if err != nil || proto.Unmarshal(plaintext, secret) != nil {
		return Damaged(key, "was altered, or written under another data key")
	}
	return nil
}

func frame(key string, envelope *storedv1.Envelope) ([]byte, error) {
	object, err := proto.MarshalOptions{}.MarshalAppend(append([]byte(magic), version), envelope)
	return append(object, checksum(key, object)...), err
}

func unframe(key string, object []byte, public proto.Message) (*storedv1.Envelope, error) {
	if !checksumMatches(key, object) {
		return nil, Damaged(key, "fails its checksum")
	}
	if found := object[len(magic)]; found != version {
		return nil, status.Errorf(codes.FailedPrecondition, "the stored object %s has format %d, and this Coppice reads %d: upgrade Coppice", key, found, version)
	}
	var envelope storedv1.Envelope
	err := proto.Unmarshal(object[len(magic)+1:len(object)-sha256.Size], &envelope)
	if err == nil && public != nil {
		err = proto.Unmarshal(envelope.GetClear(), public)
	}
	if err != nil {
		return nil, Damaged(key, "cannot be parsed")
	}
	return &envelope, nil
}

func checksumMatches(key string, object []byte) bool {
	end := len(object) - sha256.Size
	return end > len(magic) && bytes.Equal(object[end:], checksum(key, object[:end]))
}

// checksum includes the key, so an object that was moved to another key fails it.
func checksum(key string, content []byte) []byte {
	sum := sha256.Sum256(slices.Concat([]byte(key), []byte{0}, content))
	return sum[:]
}
