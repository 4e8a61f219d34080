package ownkeys

import (
	"context"
	"log/slog"
	"sync"
	"time"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/keyservice"
)

// keyCache holds one organisation's root keys and running plugins.
type keyCache struct {
	rootsMu sync.Mutex
	roots   map[string]rootKey // By id.

	pluginsMu sync.Mutex
	plugins   map[string]*keyservice.Key // By the id of their credentials.
}

func (m *Manager) cacheOf(org string) *keyCache {
	cache, _ := m.caches.LoadOrStore(org, &keyCache{roots: map[string]rootKey{}, plugins: map[string]*keyservice.Key{}})
	return cache.(*keyCache)
}

// getRoot returns nil if the key is neither in memory nor in the kernel's keyring.
func (cache *keyCache) getRoot(id string) rootKey {
	cache.rootsMu.Lock()
	defer cache.rootsMu.Unlock()
	if cache.roots[id] == nil {
		if root := loadFromKeyring(id); root != nil {
			cache.roots[id] = root
		}
	}
	return cache.roots[id]
}

// putRoot caches a root key, and copies it to the kernel's keyring for the given time.
func (cache *keyCache) putRoot(root rootKey, ttl time.Duration) {
	cache.rootsMu.Lock()
	defer cache.rootsMu.Unlock()
	cache.roots[root.id()] = root
	saveInKeyring(root, ttl)
}

// keyringTTL is how long the keyring may keep a root key. It is limited because nobody checks for a
// revocation while this service is stopped.
func (m *Manager) keyringTTL(r Record) time.Duration {
	if r.revoked() {
		return time.Until(r.GetRevocation().GetForgetTime().AsTime())
	}
	return m.settings.RevocationTime
}

// evictRoots drops the root keys that may no longer be used, and returns the record that it went by. That
// is last if Redis cannot be read.
func (m *Manager) evictRoots(ctx context.Context, last Record) Record {
	cache := m.cacheOf(last.Organisation)
	cache.rootsMu.Lock()
	defer cache.rootsMu.Unlock()
	r, err := m.Read(ctx, last.Organisation)
	if err != nil {
		if r = last; !r.forgotten() {
			return r
		}
	}
	for id := range cache.roots {
		if r.forgotten() || (id != r.GetCurrent().GetId() && id != r.GetPrevious().GetId()) {
			delete(cache.roots, id)
			deleteFromKeyring(id)
		}
	}
	if r.forgotten() {
		deleteFromKeyring(r.GetCurrent().GetId())
		deleteFromKeyring(r.GetPrevious().GetId())
	}
	return r
}

// open returns the plugin for an own key. The plugin keeps running, so that it can renew its token.
func (m *Manager) open(ctx context.Context, org string, own *credentialsv1.OwnKey) (*keyservice.Key, error) {
	cache := m.cacheOf(org)
	cache.pluginsMu.Lock()
	defer cache.pluginsMu.Unlock()
	if key := cache.plugins[own.GetCredentialsId()]; key != nil {
		return key, nil
	}
	stored := &credentialsv1.KeyCredentials{}
	if err := m.vaults.Get(ctx, credentialsName(org, own.GetCredentialsId()), stored); err != nil {
		slog.Warn("could not read the credentials of an own key", "organisation", org, "error", err)
		return nil, &keyservice.Failure{Reason: "its credentials cannot be read from the deployment's vault"}
	}
	key, err := m.connector.Open(org, own.GetKey(), stored.GetCredentials())
	if err != nil {
		return nil, errNoPlugin(org, err)
	}
	cache.plugins[own.GetCredentialsId()] = key
	return key, nil
}

func errNoPlugin(org string, err error) error {
	slog.Warn("could not start the plugin of an own key", "organisation", org, "error", err)
	return &keyservice.Failure{Reason: "the deployment cannot start the plugin for that key service, and its operator's log says why"}
}

// closePlugins stops the plugins whose credentials are no longer in use, or all of them if ctx has ended.
func (m *Manager) closePlugins(ctx context.Context, org string) {
	cache := m.cacheOf(org)
	cache.pluginsMu.Lock()
	defer cache.pluginsMu.Unlock()
	r, err := m.Read(ctx, org)
	for id, key := range cache.plugins {
		if ctx.Err() != nil || (err == nil && !usesCredentials(r, id)) {
			key.Close()
			delete(cache.plugins, id)
		}
	}
}

func usesCredentials(r Record, id string) bool {
	return id == r.GetCurrent().GetCredentialsId() || id == r.GetPrevious().GetCredentialsId()
}

func credentialsName(org, id string) string { return "own-keys/" + org + "/" + id }
