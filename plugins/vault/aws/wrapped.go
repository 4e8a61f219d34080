package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
)

const wrappedFormat = 1

// wrapped is a wrapped data key. It is stored as a format byte, this JSON, and the SHA-256 of both.
// The checksum distinguishes corruption from a key that is gone.
type wrapped struct {
	// KeyName is as the caller gave it.
	KeyName string `json:"key_name"`
	// KeyARN is the key that the name stood for, since an alias can be moved.
	KeyARN string `json:"key_arn"`
	// KeyCreated is in Unix seconds.
	KeyCreated int64  `json:"key_created"`
	Blob       []byte `json:"blob"`
}

func (w wrapped) encode() ([]byte, error) {
	fields, err := json.Marshal(w)
	content := append([]byte{wrappedFormat}, fields...)
	sum := sha256.Sum256(content)
	return append(content, sum[:]...), err
}

// decodeWrapped also returns the format version, which is zero if the data is corrupt.
func decodeWrapped(encoded []byte) (w wrapped, format byte) {
	if len(encoded) <= sha256.Size {
		return w, 0
	}
	content := encoded[:len(encoded)-sha256.Size]
	sum := sha256.Sum256(content)
	if !bytes.HasSuffix(encoded, sum[:]) || content[0] == wrappedFormat && json.Unmarshal(content[1:], &w) != nil {
		return w, 0
	}
	return w, content[0]
}

// encryptionContext keeps the caller's pairs, for CloudTrail and key policies, and
// adds one that binds them all to the key's name. It is a stored format.
func encryptionContext(keyName string, pairs map[string]string) map[string]string {
	values := url.Values{}
	for name, value := range pairs {
		values.Set(name, value)
	}
	bound := map[string]string{}
	maps.Copy(bound, pairs)
	bound["coppice:binding"] = fmt.Sprintf("%x", sha256.Sum256([]byte(keyName+"?"+values.Encode())))
	return bound
}
