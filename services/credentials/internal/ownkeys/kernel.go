package ownkeys

import (
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/services/credentials/internal/keyring"
)

// After a revocation, the root key in memory is the only way to store running sessions,
// and a restart of this service must not lose it. So the kernel's keyring holds a copy.

var warnOfKeyring sync.Once

func description(id string) string { return "coppice-root-key:" + id }

func entrust(root rootKey, lasting time.Duration) {
	if err := keyring.Put(description(root.id()), root, lasting); err != nil {
		warnOfKeyring.Do(func() {
			slog.Warn("the kernel's keyring cannot be used, so a restart of this service during a revocation loses the work that is not stored", "error", err)
		})
	}
}

func recall(id string) rootKey {
	if root := rootKey(keyring.Get(description(id), rootKeySize)); root.id() == id {
		return root
	}
	return nil
}

func withdraw(id string) { keyring.Delete(description(id)) }
