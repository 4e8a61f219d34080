package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
)

const (
	// KeySize is the length of a data key.
	KeySize = 32
	// IDSize suffices because ids are keyed: nobody can search for a collision.
	IDSize = 16
	// Overhead is what Seal adds.
	Overhead = 16
)

// ID names a chunk by its content, for one owner.
type ID [IDSize]byte

// Key is an owner's data key. Only keys derived from it touch data.
type Key struct {
	secret [KeySize]byte
	naming []byte
}

// NewKey returns the key with that secret.
func NewKey(secret [KeySize]byte) *Key {
	key := &Key{secret: secret}
	key.naming = key.derive(nil, "coppice chunk id")
	return key
}

// ID names the chunk with that SHA-256. Keying the digest, not the content, lets
// one pass over a chunk name it for an organisation and for the operator.
func (k *Key) ID(digest [sha256.Size]byte) ID {
	mac := hmac.New(sha256.New, k.naming)
	mac.Write(digest[:])
	return ID(mac.Sum(nil))
}

// PackBox encrypts the chunks of the pack at key, which is written only once.
func (k *Key) PackBox(key string) Box {
	return k.box(nil, key)
}

func (k *Key) box(salt []byte, key string) Box {
	return Box{must(cipher.NewGCM(must(aes.NewCipher(k.derive(salt, "coppice object "+key)))))}
}

func (k *Key) derive(salt []byte, purpose string) []byte {
	return must(hkdf.Key(sha256.New, k.secret[:], salt, purpose, KeySize))
}

// must is for constructors that fail only on a wrong size, which here is constant.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Box is AES-256-GCM under the key of one object. A position in it is the nonce.
type Box struct {
	aead cipher.AEAD
}

// Seal appends plaintext to dst, encrypted and tied to bound.
func (b Box) Seal(dst []byte, position uint32, plaintext, bound []byte) []byte {
	return b.aead.Seal(dst, nonce(position), plaintext, bound)
}

// Open reverses Seal.
func (b Box) Open(dst []byte, position uint32, ciphertext, bound []byte) ([]byte, error) {
	return b.aead.Open(dst, nonce(position), ciphertext, bound)
}

func nonce(position uint32) []byte {
	return binary.BigEndian.AppendUint32(make([]byte, 8, 12), position)
}
