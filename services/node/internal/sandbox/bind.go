package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"os"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/telemetry"
	"github.com/coppice/coppice/internal/templatespec"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	entropyBytes = 64
	// guestProtocol is the newest version of the guest protocol that this node supports.
	// Adding a call or a field does not need a new version.
	guestProtocol = 1
	// maxWarmUp limits how long a snapshot's processes run while their sandbox is warmed up.
	maxWarmUp = 250 * time.Millisecond
)

// preparation is the part of Bind's work that has been done in advance.
type preparation struct {
	// found is what the guest has said of its processes and connections, if anything.
	found  *guestv1.BindResponse
	frozen bool
	// blankRecord is true if the record's file exists, and is empty.
	blankRecord bool
}

// WarmUp binds a guest that has no processes to a dummy session, and has it run a command.
// Both are several times slower the first time, so this is done before a caller waits for them.
func (s *Sandbox) WarmUp(ctx context.Context) error {
	if _, err := s.bindGuest(ctx, &guestv1.BindRequest{SessionId: "coppice"}); err != nil {
		return err
	}
	return s.warmGuest(ctx)
}

// WarmUpRestored is WarmUp for a guest with a snapshot's processes, which must not see a dummy
// session. A guest that is slow to answer stays cold.
func (s *Sandbox) WarmUpRestored(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, maxWarmUp)
	defer cancel()
	_ = s.warmGuest(ctx)
}

func (s *Sandbox) warmGuest(ctx context.Context) error {
	return s.control(ctx, func(ctx context.Context, guest guestv1.ControlServiceClient) error {
		warmed, err := guest.Warm(ctx, &guestv1.WarmRequest{})
		s.warm.found = warmed.GetFound()
		return err
	})
}

// Park leaves the sandbox waiting for Bind, frozen if freeze is set.
func (s *Sandbox) Park(ctx context.Context, freeze bool) error {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	if s.warm.frozen = freeze; freeze {
		if err := s.freeze(ctx); err != nil {
			return err
		}
	}
	s.warm.blankRecord = true
	return os.WriteFile(s.host.Volume.SandboxRecord(s.id), nil, 0o600)
}

// Bind assigns the sandbox to a session. From then on it survives a restart of the node service.
func (s *Sandbox) Bind(ctx context.Context, req *nodev1.StartSandboxRequest) error {
	s.opMu.Lock()
	defer s.opMu.Unlock()
	if s.warm.frozen {
		if err := s.thaw(ctx); err != nil {
			return s.explain(err)
		}
	}

	env := map[string]string{}
	maps.Copy(env, req.GetTemplate().GetEnv())
	maps.Copy(env, req.GetEnv())
	startEnv := templatespec.StartEnv(req.GetTemplate().GetBuildEnv(), req.GetEnv())
	maps.Copy(startEnv, req.GetPlaceholders())
	found, err := s.bindGuest(ctx, &guestv1.BindRequest{
		SessionId:      req.GetRef().GetSessionId(),
		Env:            env,
		User:           req.GetTemplate().GetUser(),
		Workdir:        req.GetTemplate().GetWorkdir(),
		GrownDiskBytes: s.grownDiskBytes,
		Start:          &coppicev1.Command{Args: req.GetTemplate().GetStartArgs(), Env: startEnv},
		Continues:      req.GetContinues(),
		SkipSurvey:     s.warm.found != nil,
	})
	if err != nil {
		return err
	}
	if s.warm.found != nil {
		// Since then, only the start command can have added a process, and a new connection has a peer.
		found = s.warm.found
		found.Alone = found.GetAlone() && len(req.GetTemplate().GetStartArgs()) == 0
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.record.Sandbox.Ref, s.record.Template, s.record.Session = req.GetRef(), req.GetTemplate(), req.GetSession()
	s.startMeteringLocked()
	s.setRulesLocked(req.GetRules(), req.GetSchedule())
	s.activity.bind(found.GetAlone())
	go s.resetConnections(found.GetConnections())
	// The caller does not wait for the gateway: the guest's first connections queue in the listeners.
	go s.keepAttached()
	go s.watchOOMKills()
	return s.explain(s.saveFirstLocked())
}

// saveFirstLocked fills in the blank record if it can. Creating or renaming a file would wait for
// btrfs to commit other sandboxes' snapshots, and a write of one page is as atomic as a rename.
func (s *Sandbox) saveFirstLocked() error {
	data, err := record.Marshal(s.record)
	if err != nil || !s.warm.blankRecord || len(data) > os.Getpagesize() {
		return s.saveLocked()
	}
	file, err := os.OpenFile(s.host.Volume.SandboxRecord(s.id), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return cmp.Or(err, file.Close())
}

func (s *Sandbox) bindGuest(ctx context.Context, req *guestv1.BindRequest) (bound *guestv1.BindResponse, err error) {
	if req.AuthorityPem, err = s.host.CACertificate(ctx); err != nil {
		return nil, err
	}
	req.MemoryBytes, req.MaxProcesses, req.Entropy = s.Size().GetMemoryBytes(), s.host.Config.MaxProcesses, make([]byte, entropyBytes)
	rand.Read(req.Entropy)
	_, span := telemetry.StartChildSpan(ctx, "bind")
	defer func() { span.End(err) }()
	err = s.control(ctx, func(ctx context.Context, guest guestv1.ControlServiceClient) (err error) {
		req.Time = timestamppb.Now()
		bound, err = guest.Bind(ctx, req)
		return err
	})
	return bound, cmp.Or(err, checkProtocol(bound))
}

// checkProtocol refuses a guest daemon that was restored from a newer Coppice's snapshot.
func checkProtocol(bound *guestv1.BindResponse) error {
	if version := bound.GetProtocolVersion(); version > guestProtocol {
		return status.Errorf(codes.FailedPrecondition,
			"the session's guest daemon speaks protocol %d, and this node speaks %d: upgrade the node, or boot from the disk alone with --disk-only", version, guestProtocol)
	}
	return nil
}
