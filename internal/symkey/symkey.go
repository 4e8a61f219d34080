// Package symkey derives MACs and ciphers from a symmetric key, one for each purpose.
// Stored data depends on these derivations, so they must never change.
package symkey

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
)

// Size is the length of a key in bytes.
const Size = 32

// Key is a symmetric key.
type Key []byte

// New returns a random key.
func New() Key {
	key := make(Key, Size)
	rand.Read(key)
	return key
}

// MAC returns the HMAC-SHA256 of data. The same data has a different MAC for each purpose.
func (k Key) MAC(purpose string, data []byte) []byte {
	mac := hmac.New(sha256.New, k)
	mac.Write([]byte(purpose + "\x00"))
	mac.Write(data)
	return mac.Sum(nil)
}

// Derive returns an encryption key for one purpose, which reveals nothing about k.
func (k Key) Derive(purpose string) Key { return k.MAC("box", []byte(purpose)) }

// AEAD returns AES-GCM under k. It generates its own nonces, so pass nil as the nonce.
func (k Key) AEAD() (cipher.AEAD, error) {
	block, err := aes.NewCipher(k)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}
