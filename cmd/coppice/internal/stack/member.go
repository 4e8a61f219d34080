package stack

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

const (
	// certificateFile is in the state directory of each service that speaks to other hosts.
	certificateFile = "identity.pem"
	joinTime        = time.Minute
	// leaveNotice is how long a scheduler may go on placing sandboxes on a node that leaves.
	leaveNotice = 3 * time.Second
)

// member is a node's place in a fleet.
type member struct {
	Node      string `json:"node"`
	Enrolment string `json:"enrolment"`
	// OffersBase says that the fleet had no template when the node joined.
	OffersBase bool `json:"offers_base"`
}

func (s *stack) hasJoined() bool { return exists(s.data("state", node.name, certificateFile)) }

// offersBase reports whether the stack needs a base image of its own.
func (s *stack) offersBase(conf config.Config) bool {
	if !conf.Fleet.Joined() {
		return s.runs(conf, node)
	}
	ids, _ := s.readIdentity()
	return ids.Member != nil && ids.Member.OffersBase
}

// checkRole refuses settings that would cut the stack's data off from its records.
func (s *stack) checkRole(conf config.Config) (string, error) {
	control, storage := conf.Fleet.Listen != "", conf.Snapshotter.Storage
	switch {
	case s.running():
		conf, _ = s.effective()
		return describeRole(conf), nil
	case s.hasJoined() && !conf.Fleet.Joined():
		return "", fmt.Errorf("%s is a node of a fleet: pass --join, or pick another --data-dir", s.dataDir)
	case exists(s.data("state", credentials.name)) && conf.Fleet.Joined():
		return "", fmt.Errorf("%s has a control plane of its own, so it cannot join a fleet: pick another --data-dir", s.dataDir)
	case control && s.mayHaveSandboxes():
		return "", errors.New("the last run's sandboxes live on, and a control host runs none: run `coppice down` first")
	case (control || conf.Fleet.Joined()) && storage.Name == "local" && storage.Settings["dir"] == nil:
		return "", errors.New("the hosts of a fleet need storage that they share: pass --config with a file that sets snapshotter.storage to s3")
	}
	return describeRole(conf), s.checkNothingForgotten(conf)
}

// checkNothingForgotten refuses an `up` that leaves out where the last one kept the
// records and the snapshots. It would find none, and destroy the sandboxes that they name.
func (s *stack) checkNothingForgotten(conf config.Config) error {
	last, _ := s.effective() // Without one, that is the defaults.
	unset := func(storage config.Plugin) bool { return storage.Name == "local" && len(storage.Settings) == 0 }
	for setting, forgotten := range map[string]bool{
		"--fleet":             last.Fleet.Listen != "" && conf.Fleet.Listen == "",
		"redis.url":           !last.Fleet.Joined() && !s.runs(last, redis) && s.runs(conf, redis),
		"snapshotter.storage": !unset(last.Snapshotter.Storage) && unset(conf.Snapshotter.Storage) && conf.Snapshotter.PreviousStorage.Name == "",
	} {
		if forgotten {
			return fmt.Errorf("the last `up` had %s, and this one has not: pass the same flags and --config, or if that is meant, remove %s", setting, s.data("run", "config.yaml"))
		}
	}
	return nil
}

func describeRole(conf config.Config) string {
	switch {
	case conf.Fleet.Joined():
		return "a node of the fleet at " + strings.Join(conf.Fleet.Join, ", ")
	case conf.Fleet.Listen != "":
		return "a control host, for nodes at " + conf.Fleet.Listen
	default:
		return "one machine"
	}
}

// enrol sees to it that the node's services have their certificates, and returns its id.
func (s *stack) enrol(ctx context.Context, conf config.Config, token string) (string, error) {
	ids, err := s.ensureIdentity()
	if err != nil {
		return "", err
	}
	asked := conf.Node.ID
	if asked == config.Default().Node.ID {
		asked = ""
	}
	if !s.hasJoined() || ids.Member == nil {
		name, _ := os.Hostname()
		name, _, _ = strings.Cut(strings.ToLower(name), ".")
		// Kept from before the call, so that one whose answer was lost can be repeated.
		ids.Member = cmp.Or(ids.Member, &member{Enrolment: rand.Text()})
		ids.Member.Node = cmp.Or(asked, name)
		if err := s.writeIdentity(ids); err != nil {
			return "", err
		}
	} else if asked != "" && asked != ids.Member.Node {
		return "", fmt.Errorf("this node has joined as %s, and its id cannot change: leave the id out, or pick another --data-dir", ids.Member.Node)
	}

	certificate, _ := mtls.Load(s.data("state", node.name, certificateFile))
	certified := certificate != nil && certificate.Expiry().After(time.Now())
	if token = strings.TrimSpace(cmp.Or(token, os.Getenv("COPPICE_JOIN_TOKEN"))); token == "" && !certified {
		return "", errors.New("the node has no certificate that is still good: pass --token with what `coppice node token` prints on a control host")
	} else if token == "" {
		return ids.Member.Node, nil
	}
	if err = s.joinFleet(ctx, conf, ids, token); err != nil && certified {
		s.say("Going on with the node's certificate, since it could not %v", err)
		return ids.Member.Node, nil
	}
	return ids.Member.Node, err
}

func (s *stack) joinFleet(ctx context.Context, conf config.Config, ids identity, token string) error {
	ctx, cancel := context.WithTimeout(ctx, joinTime)
	defer cancel()
	joined, err := mtls.Join(ctx, conf.Fleet.Join, token, mtls.Identity{Node: ids.Member.Node, Enrolment: ids.Member.Enrolment})
	if err != nil {
		return fmt.Errorf("join the fleet at %s: %s", strings.Join(conf.Fleet.Join, ", "), status.Convert(err).Message())
	}
	ids.Member.OffersBase = ids.Member.OffersBase || !joined.HasBase
	err = errors.Join(s.writeIdentity(ids), os.MkdirAll(s.data("state"), 0o711))
	// The node comes last, and its certificate stands for all.
	for _, v := range s.servicesOf(conf) {
		if err == nil {
			err = makeDir(s.data("state", v.name), owner{ids.user(v), ids.group(v), 0o700})
		}
		if err == nil {
			err = writeFile(s.data("state", v.name, certificateFile), joined.Certificates[mtls.Role(v.name)], owner{ids.user(v), ids.group(v), 0o600})
		}
	}
	return err
}

// leave waits until the schedulers have moved or suspended all of the node's sessions,
// and with storeHistory until they have stored the snapshots that only it has.
func (s *stack) leave(ctx context.Context, storeHistory bool) (err error) {
	conn, err := rpc.Dial(s.address(node))
	if err != nil {
		return err
	}
	defer conn.Close()
	own := nodev1.NewSandboxServiceClient(conn)
	defer func() {
		if err != nil {
			ctx, cancel := context.WithTimeout(context.Background(), callTime)
			defer cancel()
			_, _ = own.Leave(ctx, &nodev1.LeaveRequest{Cancel: true})
		}
	}()

	began := time.Now()
	for left, moved := uint32(0), began; ; {
		var now *nodev1.GetStatusResponse
		if err := retry.WhileUnavailable(ctx, outageTime, func() (err error) {
			// Asked each time, since the node may restart.
			if _, err = own.Leave(ctx, &nodev1.LeaveRequest{StoreHistory: storeHistory}); err == nil {
				now, err = own.GetStatus(ctx, &nodev1.GetStatusRequest{})
			}
			return err
		}); err != nil {
			return fmt.Errorf("the node does not answer: %s", status.Convert(err).Message())
		}
		described := now.GetStatus().GetNode()
		if described.GetSandboxes() != left {
			if left, moved = described.GetSandboxes(), time.Now(); left > 0 {
				s.say("Waiting for %d sessions to be moved or suspended", left)
			}
		}
		switch {
		case left == 0 && time.Since(began) > leaveNotice && (!storeHistory || now.GetHandedOver()):
			return nil
		case min(time.Since(began), time.Since(described.GetReportTime().AsTime())) > outageTime:
			return fmt.Errorf("no scheduler has taken the node's %d sessions: %s", left, now.GetComplaint())
		case time.Since(moved) > suspendTime && left == 0:
			return errors.New("the node's sessions have left, but not all of its snapshots could be stored: see the schedulers' logs")
		case time.Since(moved) > suspendTime:
			return fmt.Errorf("%d sessions could be neither moved nor suspended: see their events", left)
		}
		if err := sleep(ctx, roundPause); err != nil {
			return err
		}
	}
}
