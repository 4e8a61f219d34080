package ownkeys

import (
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/symkey"
	"github.com/coppice/coppice/services/credentials/internal/keyring"
)

// After a revocation, running sessions can be stored only with the cached root key. The kernel's keyring
// holds a copy, so that a restart of this service does not lose it.

var keyringWarning sync.Once

func keyringName(id string) string { return "coppice-root-key:" + id }

func saveInKeyring(root rootKey, ttl time.Duration) {
	if err := keyring.Put(keyringName(root.id()), root, ttl); err != nil {
		keyringWarning.Do(func() {
			slog.Warn("the kernel's keyring cannot be used, so a restart of this service during a revocation loses the work that is not stored", "error", err)
		})
	}
}

func loadFromKeyring(id string) rootKey {
	if root := rootKey(keyring.Get(keyringName(id), symkey.Size)); root.id() == id {
		return root
	}
	return nil
}

func deleteFromKeyring(id string) { keyring.Delete(keyringName(id)) }
