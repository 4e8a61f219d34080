package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/record"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Records maps sandbox ids to the records that an earlier run of the node service wrote.
type Records map[string]*recordv1.Sandbox

// ReadRecords reads the records of the bound sandboxes on a volume. A sandbox with a damaged
// record is left out, so Adopt will remove it, but its disk is quarantined first.
func ReadRecords(vol *volume.Volume) (Records, error) {
	list, err := vol.Sandboxes()
	if err != nil {
		return nil, err
	}
	records := Records{}
	for _, id := range list {
		data, err := os.ReadFile(vol.SandboxRecord(id))
		// A power cut can leave the file of a very new sandbox empty.
		if errors.Is(err, fs.ErrNotExist) || (err == nil && len(data) == 0) {
			continue
		}
		r := &recordv1.Sandbox{}
		if err == nil {
			err = record.Unmarshal(data, r)
		}
		switch complete := r.GetSandbox().GetRef() != nil && r.GetHandle().GetSandboxId() == id && r.GetSize() != nil; {
		case complete && err == nil:
			records[id] = r
		case complete && r.GetVersion() > record.Version:
			// A newer Coppice wrote the record. Refuse to start, or every sandbox would be removed.
			return nil, fmt.Errorf("sandbox %s: %w", id, err)
		default:
			quarantined, moveErr := vol.Quarantine(id)
			slog.Error("a sandbox's record cannot be read, so the sandbox is ended and its session goes back to its last snapshot",
				"sandbox", id, "error", errors.Join(cmp.Or(err, errors.New("the record is incomplete")), moveErr), "disk", quarantined.Disk())
		}
	}
	return records, nil
}

// Driver names the driver of the sandboxes that may still be running. It is empty if there are none.
func (r Records) Driver() string {
	for _, entry := range r {
		if entry.GetSandbox().GetState() != ended {
			return entry.GetDriver()
		}
	}
	return ""
}

// Adopt takes control of the recorded sandboxes again, and removes all others.
func (h *Host) Adopt(ctx context.Context, records Records) ([]*Sandbox, error) {
	if err := h.removeOrphans(records); err != nil {
		return nil, err
	}
	var adopted []*Sandbox
	for id, r := range records {
		s := h.newSandbox(id, r)
		s.releaseRuntime = h.Runtimes.Retain(s.RuntimeDigest())
		adopted = append(adopted, s)
	}
	// Retain every build before adopting any sandbox, because ending one prunes the unused builds.
	h.Runtimes.Prune()
	for _, s := range adopted {
		if err := s.adopt(ctx); err != nil {
			return nil, fmt.Errorf("adopt sandbox %s: %w", s.id, err)
		}
	}
	return adopted, nil
}

func (s *Sandbox) adopt(ctx context.Context) error {
	recorded := s.Status()
	if recorded.GetState() == ended {
		s.Stop(recorded.GetReason())
		return nil
	}
	found, err := s.host.Driver.Inspect(ctx, &isolationv1.InspectRequest{Handle: s.record.GetHandle()})
	if err != nil {
		return err
	}
	if found.GetState() == isolationv1.State_STATE_ENDED {
		s.end(s.unobservedExit())
		return nil
	}
	if err := s.listenForGuest(); err != nil {
		return err
	}
	go s.watchForCrash()
	if s.host.InFleet {
		// The lease was lost when the node service stopped.
		s.Fence()
	}
	go s.keepAttached()
	go s.watchOOMKills()
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	// The service may have died halfway through a pause, a resume or a full snapshot.
	if frozen := found.GetState() == isolationv1.State_STATE_PAUSED; frozen && recorded.GetState() == running {
		s.warnOnError("thaw an adopted sandbox", s.thaw(s.lifetime))
	} else if !frozen && recorded.GetState() == paused {
		s.warnOnError("freeze an adopted sandbox", s.freeze(s.lifetime))
	}
	return nil
}

// StopAll ends every sandbox on the node. It keeps the disks of sessions, to be salvaged later.
func (h *Host) StopAll(records Records) error {
	for id, r := range records {
		switch s := h.newSandbox(id, r); {
		case r.GetSandbox().GetState() == ended:
		case s.hostRebooted():
			s.end(s.unobservedExit())
		default:
			s.Stop("the node was shut down while the sandbox ran")
		}
	}
	return h.removeOrphans(records)
}

func (h *Host) removeOrphans(keep Records) error {
	found, err := h.Volume.Sandboxes()
	if err != nil {
		return err
	}
	groups, err := h.Cgroups.List()
	if err != nil {
		return err
	}
	slots, err := os.ReadDir(h.Config.RunDir)
	if err != nil {
		return err
	}
	for _, slot := range slots {
		found = append(found, slot.Name())
	}
	found = append(found, groups...)
	slices.Sort(found)
	for _, id := range slices.Compact(found) {
		if keep[id] != nil || !ids.Sandbox.Is(id) {
			continue
		}
		if err := h.remove(id); err != nil {
			slog.Warn("could not remove an orphaned sandbox", "sandbox", id, "error", err)
		}
	}
	return nil
}
