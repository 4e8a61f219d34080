package stack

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

	"github.com/coppice/coppice/internal/config"
)

// prepareTime allows for building the base template.
const prepareTime = 15 * time.Minute

var errNotPrepared = errors.New("`coppice service prepare` has not run here since the last boot")

// enrolled finds a service that the stack has been prepared for, and the stack's ids.
func (s *stack) enrolled(name string) (*service, identity, error) {
	var names []string
	for _, v := range services {
		names = append(names, v.name)
	}
	index := slices.Index(names, name)
	if index < 0 {
		return nil, identity{}, fmt.Errorf("there is no service %q: use one of %s", name, strings.Join(names, ", "))
	}
	switch r, err := s.readRoll(); {
	case err != nil:
		return nil, identity{}, err
	case len(r.Services) == 0:
		return nil, identity{}, fmt.Errorf("%s: %w", s.dataDir, errNotPrepared)
	case !slices.Contains(r.Services, name):
		return nil, identity{}, fmt.Errorf("%s was prepared for %s, and not for the %s", s.dataDir, strings.Join(r.Services, ", "), name)
	default:
		return services[index], identity{FirstID: r.FirstID}, nil
	}
}

// become replaces this process with a service. After a boot, containers start in any order,
// so it waits for the stack to be prepared.
func (s *stack) become(ctx context.Context, name string) error {
	v, ids, err := s.enrolled(name)
	if errors.Is(err, errNotPrepared) {
		s.say("Waiting: %v", err)
	}
	for began := time.Now(); errors.Is(err, errNotPrepared) && time.Since(began) < prepareTime; {
		if err := sleep(ctx, 10*pollTime); err != nil {
			return err
		}
		v, ids, err = s.enrolled(name)
	}
	if err != nil {
		return err
	}
	program := s.program(v, ids, config.Default())
	if err := assume(program.User); err != nil {
		return fmt.Errorf("the %s runs as user %d, group %d and the groups %v: %w", name, program.User.Uid, program.User.Gid, program.User.Groups, err)
	}
	path, err := exec.LookPath(program.Args[0])
	if err != nil {
		return err
	}
	// Whatever runs the service has chosen its environment, but for what it gets here.
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "TMPDIR=") || strings.HasPrefix(variable, "COPPICE_JOIN_TOKEN=")
	})
	if err := os.Chdir("/"); err != nil {
		return err
	}
	return syscall.Exec(path, program.Args, append(env, "TMPDIR="+s.private(v, "tmp")))
}

// assume changes from root to a user, or checks that the process is that user already.
func assume(user *syscall.Credential) error {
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
		return errors.New("start it with those, or as root")
	}
	return nil
}
