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

// Records is what an earlier run of the node left of sessions' sandboxes, by id.
type Records map[string]*recordv1.Sandbox

// ReadRecords finds the sandboxes on a volume that were given to sessions. One whose
// record is damaged is left out, and so will be reaped; its disk is set aside.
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
		switch whole := r.GetSandbox().GetRef() != nil && r.GetHandle().GetSandboxId() == id && r.GetSize() != nil; {
		case whole && err == nil:
			records[id] = r
		case whole && r.GetVersion() > record.Version:
			// It is this program that is wrong, and must not end them all.
			return nil, fmt.Errorf("sandbox %s: %w", id, err)
		default:
			kept, moveErr := vol.SetAside(id)
			slog.Error("a sandbox's record cannot be read, so it is ended and its session goes back to its last snapshot",
				"sandbox", id, "error", errors.Join(cmp.Or(err, errors.New("the record is not whole")), moveErr), "disk", kept.Disk())
		}
	}
	return records, nil
}

// Driver is the driver of the sandboxes that may still run, or empty if none do.
func (r Records) Driver() string {
	for _, one := range r {
		if one.GetSandbox().GetState() != ended {
			return one.GetDriver()
		}
	}
	return ""
}

// Adopt takes up the recorded sandboxes again, and reaps all others.
func (h *Host) Adopt(ctx context.Context, records Records) ([]*Sandbox, error) {
	if err := h.reapAllBut(records); err != nil {
		return nil, err
	}
	var adopted []*Sandbox
	for id, r := range records {
		s := h.newSandbox(id, r)
		s.releaseRuntime = h.Runtimes.Hold(s.RuntimeDigest())
		adopted = append(adopted, s)
	}
	// Only now, since the end of one prunes the builds that nobody holds.
	h.Runtimes.Prune()
	for _, s := range adopted {
		if err := s.adopt(ctx); err != nil {
			return nil, fmt.Errorf("adopt sandbox %s: %w", s.id, err)
		}
	}
	return adopted, nil
}

func (s *Sandbox) adopt(ctx context.Context) error {
	wanted := s.Status()
	if wanted.GetState() == ended {
		s.Stop(wanted.GetReason())
		return nil
	}
	found, err := s.host.Driver.Inspect(ctx, &isolationv1.InspectRequest{Handle: s.record.GetHandle()})
	if err != nil {
		return err
	}
	if found.GetState() == isolationv1.State_STATE_ENDED {
		s.end(s.unseenEnding())
		return nil
	}
	if err := s.listen(); err != nil {
		return err
	}
	go s.watch()
	if s.host.Leased {
		// Its lease ended with the last run of the node.
		s.Fence()
	}
	go s.keepAttached()
	go s.watchMemory()
	// The node may have died halfway through a pause, or in a snapshot's.
	if frozen := found.GetState() == isolationv1.State_STATE_PAUSED; frozen && wanted.GetState() == running {
		s.tolerate("thaw it", s.thaw(s.life))
	} else if !frozen && wanted.GetState() == paused {
		s.tolerate("freeze it", s.freeze(s.life))
	}
	return nil
}

// StopAll ends every sandbox on the node. Sessions' disks stay, to be salvaged.
func (h *Host) StopAll(records Records) error {
	for id, r := range records {
		switch s := h.newSandbox(id, r); {
		case r.GetSandbox().GetState() == ended:
		case s.hostWasReset():
			s.end(s.unseenEnding())
		default:
			s.Stop("the node was shut down while the sandbox ran")
		}
	}
	return errors.Join(h.reapAllBut(records), h.Cgroups.Remove())
}

func (h *Host) reapAllBut(keep Records) error {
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
			slog.Warn("could not reap a sandbox", "sandbox", id, "error", err)
		}
	}
	return nil
}
