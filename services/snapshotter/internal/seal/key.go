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

// Key is an owner's data key. Data is only ever encrypted with keys derived from it.
type Key struct {
	secret [KeySize]byte
	idKey  []byte
}

// NewKey returns the key with that secret.
func NewKey(secret [KeySize]byte) *Key {
	key := &Key{secret: secret}
	key.idKey = key.derive(nil, "coppice chunk id")
	return key
}

// ID returns the id of the chunk with that SHA-256. The HMAC covers the digest and not the
// content, so one pass over a chunk gives both its organisation's id and the operator's.
func (k *Key) ID(digest [sha256.Size]byte) ID {
	mac := hmac.New(sha256.New, k.idKey)
	mac.Write(digest[:])
	return ID(mac.Sum(nil))
}

// PackCipher returns the cipher for the chunks of the pack at key. It needs no salt, because a
// pack is written only once.
func (k *Key) PackCipher(key string) Cipher {
	return k.cipherFor(nil, key)
}

func (k *Key) cipherFor(salt []byte, key string) Cipher {
	return Cipher{must(cipher.NewGCM(must(aes.NewCipher(k.derive(salt, "coppice object "+key)))))}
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

// Cipher is AES-256-GCM under the key of one object. The nonce is a position in that object.
type Cipher struct {
	aead cipher.AEAD
}

// Seal encrypts plaintext, authenticates it together with additionalData, and appends the result
// to dst.
func (b Cipher) Seal(dst []byte, position uint32, plaintext, additionalData []byte) []byte {
	return b.aead.Seal(dst, nonce(position), plaintext, additionalData)
}

// Open reverses Seal.
func (b Cipher) Open(dst []byte, position uint32, ciphertext, additionalData []byte) ([]byte, error) {
	return b.aead.Open(dst, nonce(position), ciphertext, additionalData)
}

func nonce(position uint32) []byte {
	return binary.BigEndian.AppendUint32(make([]byte, 8, 12), position)
}
