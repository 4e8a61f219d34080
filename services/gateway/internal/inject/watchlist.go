package inject

import (
	"slices"
	"sync"

	"github.com/coppice/coppice/services/gateway/internal/inject/scrub"
)

const (
	// valuesPerSlot is how many of the latest values of a secret or cookie are scrubbed. A value that was
	// rotated or revoked here may still be valid at its host.
	valuesPerSlot = 8
	// maxCachedHosts bounds the cache, since a wildcard matches any number of hosts.
	maxCachedHosts = 256
)

// watchlist holds the values that must not reach the guest. Each is scrubbed only from its own hosts'
// responses. Any other host could discover it by seeing which guesses are masked.
type watchlist struct {
	mu     sync.Mutex
	slots  map[string][]*watched
	byHost map[string][]*scrub.Needle
}

type watched struct {
	value   string
	hosts   []string
	needles []*scrub.Needle
}

// add makes a value the latest of its slot.
func (w *watchlist) add(slot, value string, hosts ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.slots == nil {
		w.slots = map[string][]*watched{}
	}
	values := w.slots[slot]
	var latest *watched
	if i := slices.IndexFunc(values, func(v *watched) bool { return v.value == value }); i >= 0 {
		latest = values[i]
		values = slices.Delete(values, i, i+1)
	} else {
		latest = &watched{value: value, needles: scrub.Needles(value)}
	}
	latest.hosts = union(latest.hosts, hosts)
	w.slots[slot] = newest(append(values, latest), valuesPerSlot)
	w.byHost = nil
}

func (w *watchlist) forget(slot string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.slots, slot)
	w.byHost = nil
}

func (w *watchlist) needles(host string) []*scrub.Needle {
	w.mu.Lock()
	defer w.mu.Unlock()
	needles, ok := w.byHost[host]
	if ok || len(w.slots) == 0 {
		return needles
	}
	for _, values := range w.slots {
		for _, v := range values {
			if slices.ContainsFunc(v.hosts, func(pattern string) bool { return hostMatches(pattern, host) }) {
				needles = append(needles, v.needles...)
			}
		}
	}
	if w.byHost == nil || len(w.byHost) >= maxCachedHosts {
		w.byHost = map[string][]*scrub.Needle{}
	}
	w.byHost[host] = needles
	return needles
}

func newest[T any](list []T, n int) []T { return list[max(0, len(list)-n):] }

func union(a, b []string) []string {
	both := slices.Concat(a, b)
	slices.Sort(both)
	return slices.Compact(both)
}
