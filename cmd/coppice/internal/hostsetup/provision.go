package hostsetup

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

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/mtls"
)

const joinTimeout = time.Minute

// Provision does the slow steps that come before Prepare: it joins the fleet, and builds the
// base image. It records the results in conf.
func Provision(ctx context.Context, s *stack.Stack, conf *config.Config, token string) (err error) {
	if conf.Fleet.Joined() {
		if conf.Node.ID, err = enrol(ctx, s, *conf, token); err != nil {
			return err
		}
	}
	if conf.Node.BaseImage == "" && needsBaseImage(s, *conf) {
		var found bool
		if conf.Node.BaseImage, found = baseimage.Find(); !found {
			s.Logf("Building the base template, which takes about a minute, once.")
			conf.Node.BaseImage, err = baseimage.Ensure(ctx, baseimage.CacheDir, s.Log)
		}
	}
	return err
}

// needsBaseImage reports whether this host must supply the base template's image.
func needsBaseImage(s *stack.Stack, conf config.Config) bool {
	if !conf.Fleet.Joined() {
		return s.Runs(conf, stack.Node)
	}
	ids, _ := s.ReadIdentity()
	return ids.Member != nil && ids.Member.OffersBase
}

func buildsImage(s *stack.Stack, conf config.Config) bool {
	_, found := baseimage.Find()
	return needsBaseImage(s, conf) && conf.Node.BaseImage == "" && !found
}

func hasJoined(s *stack.Stack) bool {
	return stack.Exists(s.DataPath("state", stack.Node.Name, stack.CertificateFile))
}

// enrol makes sure that the node's services have fleet certificates, and returns the node's id.
func enrol(ctx context.Context, s *stack.Stack, conf config.Config, token string) (string, error) {
	ids, err := s.EnsureIdentity(0)
	if err != nil {
		return "", err
	}
	requested := conf.Node.ID
	if requested == config.Default().Node.ID {
		requested = ""
	}
	if !hasJoined(s) || ids.Member == nil {
		name, _ := os.Hostname()
		name, _, _ = strings.Cut(strings.ToLower(name), ".")
		// The enrolment is saved before the call, so that it can be retried if the response is lost.
		ids.Member = cmp.Or(ids.Member, &stack.Member{Enrolment: rand.Text()})
		ids.Member.Node = cmp.Or(requested, name)
		if err := s.WriteIdentity(ids); err != nil {
			return "", err
		}
	} else if requested != "" && requested != ids.Member.Node {
		return "", fmt.Errorf("this node has joined as %s, and its id cannot change: leave the id out, or pick another --data-dir", ids.Member.Node)
	}

	certificate, _ := mtls.Load(s.DataPath("state", stack.Node.Name, stack.CertificateFile))
	certified := certificate != nil && certificate.Expiry().After(time.Now())
	if token = strings.TrimSpace(cmp.Or(token, os.Getenv("COPPICE_JOIN_TOKEN"))); token == "" && !certified {
		return "", errors.New("the node has no certificate that is still good: pass --token with what `coppice node token` prints on a control host")
	} else if token == "" {
		return ids.Member.Node, nil
	}
	if err = joinFleet(ctx, s, conf, ids, token); err != nil && certified {
		s.Logf("Going on with the node's certificate, since it could not %v", err)
		return ids.Member.Node, nil
	}
	return ids.Member.Node, err
}

func joinFleet(ctx context.Context, s *stack.Stack, conf config.Config, ids stack.Identity, token string) error {
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	joined, err := mtls.Join(ctx, conf.Fleet.Join, token, mtls.Identity{Node: ids.Member.Node, Enrolment: ids.Member.Enrolment})
	if err != nil {
		return fmt.Errorf("join the fleet at %s: %s", strings.Join(conf.Fleet.Join, ", "), status.Convert(err).Message())
	}
	ids.Member.OffersBase = ids.Member.OffersBase || !joined.HasBase
	err = errors.Join(s.WriteIdentity(ids), os.MkdirAll(s.DataPath("state"), 0o711))
	// The node's certificate is written last, so if it exists, the others do too.
	for _, v := range s.ServicesFor(conf) {
		if err == nil {
			err = stack.MakeDir(s.DataPath("state", v.Name), ids.OwnedBy(v, 0o700))
		}
		if err == nil {
			err = stack.WriteFile(s.DataPath("state", v.Name, stack.CertificateFile), joined.Certificates[mtls.Role(v.Name)], ids.OwnedBy(v, 0o600))
		}
	}
	return err
}
