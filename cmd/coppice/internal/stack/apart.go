package stack

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/host"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/mounts"
	"github.com/coppice/coppice/internal/config"
)

// maxFirstID leaves a block of ids that fit a signed 32-bit number, as containers' must.
const maxFirstID = 1<<31 - idBlock

// roll is what anybody may know of a stack whose services run apart: each by itself,
// under a container engine or the like, with no supervisor.
type roll struct {
	Version int `json:"version"`
	FirstID int `json:"first_id"`
	// Services is empty until all is ready for them.
	Services []string `json:"services"`
}

func (s *stack) rollFile() string { return s.runtime("services.json") }

func (s *stack) apart() bool { return exists(s.rollFile()) }

func (s *stack) checkNotApart() error {
	if s.apart() {
		return fmt.Errorf("the services of %s run one by one: stop them, and run `coppice service release`", s.dataDir)
	}
	return nil
}

func (s *stack) readRoll() (r roll, _ error) {
	text, err := os.ReadFile(s.rollFile())
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	} else if err != nil {
		return r, err
	}
	if json.Unmarshal(text, &r) != nil || r.Version != formatVersion || r.FirstID <= 0 {
		return r, fmt.Errorf("%s is not of this Coppice: run `coppice service prepare` again", s.rollFile())
	}
	return r, nil
}

func (s *stack) writeRoll(ids identity, ready []*service) error {
	r := roll{Version: formatVersion, FirstID: ids.FirstID}
	for _, v := range ready {
		r.Services = append(r.Services, v.name)
	}
	text, err := json.Marshal(r)
	if err == nil {
		err = os.MkdirAll(s.runtimeDir, 0o755)
	}
	if err != nil {
		return err
	}
	return writeFile(s.rollFile(), text, owner{mode: 0o644})
}

// prepareApart does all that `up` does before it starts the services. They may be running.
func (s *stack) prepareApart(ctx context.Context, flags options) error {
	if _, err := host.Root(); err != nil {
		return err
	}
	conf, err := flags.settings()
	if err != nil {
		return err
	}
	conf.Edge.Listen = cmp.Or(conf.Edge.Listen, defaultEdgeAddress)
	release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := errors.Join(s.checkApart(conf), runChecks(s.hostChecks(conf))); err != nil {
		return err
	}
	ids, err := s.ensureIdentity()
	if err != nil {
		return err
	}
	if s.firstID != 0 && s.firstID != ids.FirstID {
		return fmt.Errorf("the files in %s are owned by the ids from %d, so --first-id cannot change", s.dataDir, ids.FirstID)
	}
	if err := s.provide(ctx, &conf, flags.token); err != nil {
		return err
	}
	if !s.apart() {
		err = s.writeRoll(ids, nil)
	}
	if s.runs(conf, node) {
		err = errors.Join(err, host.MakeLoopFiles())
	}
	if err == nil {
		err = s.prepare(conf, int64(flags.volumeSize))
	}
	if err == nil && s.runs(conf, node) {
		err = os.WriteFile(s.startedMark(), nil, 0o644)
	}
	if err != nil {
		return err
	}
	s.say("%s is prepared as %s.", s.dataDir, describeRole(conf))
	return s.writeRoll(ids, s.servicesOf(conf))
}

func (s *stack) checkApart(conf config.Config) error {
	if exists(s.runtimeDir) && !s.apart() {
		return fmt.Errorf("`coppice up` has the stack in %s: run `coppice down` first", s.dataDir)
	}
	if s.firstID < 0 || s.firstID > maxFirstID {
		return fmt.Errorf("--first-id must be from 1 to %d", maxFirstID)
	}
	if _, _, err := net.SplitHostPort(s.apiAddress); s.apiAddress != "" && (err != nil || strings.ContainsAny(s.apiAddress, " \t\r\n$#'\",")) {
		return fmt.Errorf("--api-address must be HOST:PORT, and not %q", s.apiAddress)
	}
	for _, address := range []string{conf.Scheduler.Listen, conf.Edge.Listen, conf.Fleet.Listen, conf.Fleet.NodeListen} {
		if strings.HasSuffix(address, ":0") {
			return fmt.Errorf("nothing would know the port that %s picks: name one", address)
		}
	}
	for _, path := range append(s.unprivilegedPrograms(conf), s.data("state")) {
		for dir := filepath.Dir(path); dir != "/"; dir = filepath.Dir(dir) {
			if info, err := os.Stat(dir); err == nil && info.Mode()&0o001 == 0 {
				return fmt.Errorf("the services run as users of their own, who may not enter %s: run `chmod o+x` on it, or use another place", dir)
			}
		}
	}
	return nil
}

// expose makes source appear at target. A link takes no privilege and is the same in every
// container; a mount works where the way to source is closed.
func (s *stack) expose(source, target string) error {
	if s.apart() {
		if err := os.Symlink(source, target); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	}
	if mounts.At(target) {
		return nil
	}
	return mounts.Bind(source, target)
}

// leaveApart takes every session off the node, whose services are running.
func (s *stack) leaveApart(ctx context.Context, storeHistory bool) error {
	if _, err := host.Root(); err != nil {
		return err
	}
	conf, err := s.effective()
	if err != nil || !s.apart() || !s.runs(conf, node) {
		return fmt.Errorf("no node is prepared in %s", s.dataDir)
	}
	if !storeHistory {
		return s.vacate(ctx, conf)
	} else if !conf.Fleet.Joined() {
		return errors.New("--store-history is for a node of a fleet")
	}
	return s.leave(ctx, true)
}

// releaseApart undoes prepareApart, and destroys the sandboxes.
func (s *stack) releaseApart(ctx context.Context) error {
	if _, err := host.Root(); err != nil {
		return err
	}
	if !exists(s.runtimeDir) {
		return nil
	}
	release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	if !s.apart() {
		return fmt.Errorf("`coppice up` has the stack in %s: run `coppice down`", s.dataDir)
	}
	for _, v := range services {
		if answers("unix", s.socket(v), "", "") {
			return fmt.Errorf("the %s of %s is running: stop its services first", v.name, s.dataDir)
		}
	}
	if s.mayHaveSandboxes() {
		if err := host.MakeLoopFiles(); err != nil {
			return err
		}
	}
	if err := s.reap(); err != nil {
		return err
	}
	return s.dismantle()
}
