package entrypoint

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/coppice/coppice/cmd/coppice/internal/health"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
)

// prepareTimeout is long enough to build the base template.
const prepareTimeout = 15 * time.Minute

var errNotPrepared = errors.New("`coppice service prepare` has not run here since the last boot")

// findService returns a service that the stack has been prepared for, and the stack's ids.
func findService(s *stack.Stack, name string) (*stack.Service, stack.Identity, error) {
	var names []string
	for _, v := range stack.Services {
		names = append(names, v.Name)
	}
	index := slices.Index(names, name)
	if index < 0 {
		return nil, stack.Identity{}, fmt.Errorf("there is no service %q: use one of %s", name, strings.Join(names, ", "))
	}
	switch manifest, err := s.ReadManifest(); {
	case err != nil:
		return nil, stack.Identity{}, err
	case len(manifest.Services) == 0:
		return nil, stack.Identity{}, fmt.Errorf("%s: %w", s.DataDir, errNotPrepared)
	case !slices.Contains(manifest.Services, name):
		return nil, stack.Identity{}, fmt.Errorf("%s was prepared for %s, and not for the %s", s.DataDir, strings.Join(manifest.Services, ", "), name)
	default:
		return stack.Services[index], stack.Identity{FirstID: manifest.FirstID}, nil
	}
}

// Exec replaces this process with the named service. It first waits for Prepare to finish,
// because containers start in any order after a boot.
func Exec(ctx context.Context, s *stack.Stack, name string) error {
	v, ids, err := findService(s, name)
	if errors.Is(err, errNotPrepared) {
		s.Logf("Waiting: %v", err)
	}
	for began := time.Now(); errors.Is(err, errNotPrepared) && time.Since(began) < prepareTimeout; {
		if err := stack.Sleep(ctx, 10*stack.PollInterval); err != nil {
			return err
		}
		v, ids, err = findService(s, name)
	}
	if err != nil {
		return err
	}
	process := s.Process(v, ids, config.Default())
	if err := switchUser(process.User); err != nil {
		return fmt.Errorf("the %s runs as user %d, group %d and the groups %v: %w", name, process.User.Uid, process.User.Gid, process.User.Groups, err)
	}
	path, err := exec.LookPath(process.Args[0])
	if err != nil {
		return err
	}
	// The service inherits the environment, except for the join token and TMPDIR.
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "TMPDIR=") || strings.HasPrefix(variable, "COPPICE_JOIN_TOKEN=")
	})
	if err := os.Chdir("/"); err != nil {
		return err
	}
	return syscall.Exec(path, process.Args, append(env, "TMPDIR="+s.PrivatePath(v, "tmp")))
}

// switchUser drops from root to a user. If the process is not root, it must be that user
// already.
func switchUser(user *syscall.Credential) error {
	var groups []int
	for _, group := range user.Groups {
		groups = append(groups, int(group))
	}
	if os.Geteuid() == 0 {
		return errors.Join(syscall.Setgroups(groups), syscall.Setgid(int(user.Gid)), syscall.Setuid(int(user.Uid)))
	}
	has, err := os.Getgroups()
	lacks := slices.ContainsFunc(groups, func(group int) bool { return !slices.Contains(has, group) })
	if err != nil || lacks || os.Geteuid() != int(user.Uid) || os.Getegid() != int(user.Gid) {
		return errors.New("start it with those ids, or as root")
	}
	return nil
}

// Check fails unless the named service is serving.
func Check(ctx context.Context, s *stack.Stack, name string) error {
	v, ids, err := findService(s, name)
	if err != nil {
		return err
	}
	return health.CheckService(ctx, s, v, ids)
}
