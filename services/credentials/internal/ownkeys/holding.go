package ownkeys

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/coppice/coppice/internal/ownkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/credentials/internal/foreign"
)

// holding is what this process has of one organisation's keys.
type holding struct {
	rootsMu sync.Mutex
	roots   map[string]rootKey // By id.

	pluginsMu sync.Mutex
	plugins   map[string]*foreign.Key // By the id of their credentials.
}

func (k *Keeper) holding(org string) *holding {
	h, _ := k.holdings.LoadOrStore(org, &holding{roots: map[string]rootKey{}, plugins: map[string]*foreign.Key{}})
	return h.(*holding)
}

// root is nil if neither this process nor the kernel has it.
func (h *holding) root(id string) rootKey {
	h.rootsMu.Lock()
	defer h.rootsMu.Unlock()
	if h.roots[id] == nil {
		if root := recall(id); root != nil {
			h.roots[id] = root
		}
	}
	return h.roots[id]
}

// hold keeps a root key, and for a while has the kernel keep it for the next process.
func (h *holding) hold(root rootKey, lasting time.Duration) {
	h.rootsMu.Lock()
	defer h.rootsMu.Unlock()
	h.roots[root.id()] = root
	entrust(root, lasting)
}

// heldFor is how long a root key may outlast this process, which cannot then check it.
func (k *Keeper) heldFor(r ownkey.Record) time.Duration {
	if r.Revoked() {
		return time.Until(r.GetRevocation().GetForgetTime().AsTime())
	}
	return k.settings.RevocationTime
}

// dropRoots lets go of the root keys that may no longer be used, by the record as it is
// now or else as it was last known. It returns that.
func (k *Keeper) dropRoots(ctx context.Context, last ownkey.Record) ownkey.Record {
	h := k.holding(last.Organisation)
	h.rootsMu.Lock()
	defer h.rootsMu.Unlock()
	r, err := k.Read(ctx, last.Organisation)
	if err != nil {
		if r = last; !r.Forgotten() {
			return r
		}
	}
	for id := range h.roots {
		if r.Forgotten() || (id != r.GetPresent().GetId() && id != r.GetPrevious().GetId()) {
			delete(h.roots, id)
			withdraw(id)
		}
	}
	if r.Forgotten() {
		withdraw(r.GetPresent().GetId())
		withdraw(r.GetPrevious().GetId())
	}
	return r
}

// open returns the plugin of an own key, which runs on so as to renew its token.
func (k *Keeper) open(ctx context.Context, org string, own *credentialsv1.OwnKey) (*foreign.Key, error) {
	h := k.holding(org)
	h.pluginsMu.Lock()
	defer h.pluginsMu.Unlock()
	if key := h.plugins[own.GetCredentialsId()]; key != nil {
		return key, nil
	}
	kept := &credentialsv1.KeyCredentials{}
	if err := k.vaults.Get(ctx, credentialsName(org, own.GetCredentialsId()), kept); err != nil {
		slog.Warn("could not read the credentials of an own key", "organisation", org, "error", err)
		return nil, &foreign.Failure{Why: "its credentials cannot be read from the deployment's vault"}
	}
	key, err := k.services.Open(org, own.GetKey(), kept.GetCredentials())
	if err != nil {
		return nil, noPlugin(org, err)
	}
	h.plugins[own.GetCredentialsId()] = key
	return key, nil
}

func noPlugin(org string, err error) error {
	slog.Warn("could not start the plugin of an own key", "organisation", org, "error", err)
	return &foreign.Failure{Why: "the deployment cannot start the plugin for that key service, and its operator's log says why"}
}

// closePlugins ends the plugins whose credentials are no longer in use, or all once ctx has ended.
func (k *Keeper) closePlugins(ctx context.Context, org string) {
	h := k.holding(org)
	h.pluginsMu.Lock()
	defer h.pluginsMu.Unlock()
	r, err := k.Read(ctx, org)
	for id, key := range h.plugins {
		if ctx.Err() != nil || (err == nil && !usesCredentials(r, id)) {
			key.Close()
			delete(h.plugins, id)
		}
	}
}

func usesCredentials(r ownkey.Record, id string) bool {
	return id == r.GetPresent().GetCredentialsId() || id == r.GetPrevious().GetCredentialsId()
}

func credentialsName(org, id string) string { return "own-keys/" + org + "/" + id }
