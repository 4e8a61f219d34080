package process

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/guest/internal/account"
	"github.com/coppice/coppice/guest/internal/fault"
	"github.com/coppice/coppice/guest/internal/profile"
	"github.com/coppice/coppice/guest/internal/trust"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	defaultTerm = "xterm-256color"
	// maxCommand is 1 MiB of arguments and environment, and room for their framing.
	maxCommand = 1<<20 + 128<<10
)

// Defaults are the session's settings for its commands.
type Defaults struct {
	SessionID, User, Workdir string
	Env                      map[string]string
	// TrustsGateway is set once the gateway's certificate has been installed.
	TrustsGateway bool
}

// launch is a command whose user, program and environment have been resolved.
type launch struct {
	command *coppicev1.Command // with its user and directory filled in
	user    account.User
	program string
	env     []string
}

func resolve(command *coppicev1.Command, defaults Defaults) (*launch, error) {
	if err := check(command); err != nil {
		return nil, err
	}
	command = proto.CloneOf(command)
	command.User = cmp.Or(command.GetUser(), defaults.User, "root")
	user, err := account.Load().Lookup(command.GetUser())
	if err != nil {
		return nil, err
	}
	dir := user.Path(user.Path(user.Home, defaults.Workdir), command.GetCwd())
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		if err != nil && !isMissing(err) {
			return nil, fault.Wrap(err, "run in %q", dir)
		}
		if named := cmp.Or(command.GetCwd(), defaults.Workdir); named != "" && named != "~" {
			return nil, status.Errorf(codes.InvalidArgument, "there is no directory %q to run in: make it, or name another", dir)
		}
		dir = "/" // system users have no home
	}
	command.Cwd = strings.ToValidUTF8(dir, "\uFFFD")

	env := map[string]string{"PATH": defaultPath, "HOME": user.Home, "USER": user.Name, "LOGNAME": user.Name, "SHELL": user.Shell}
	if command.GetTerminal() != nil {
		env["TERM"] = defaultTerm
	}
	maps.Copy(env, defaults.Env)
	env["COPPICE_SESSION_ID"] = defaults.SessionID
	maps.Copy(env, command.GetEnv())
	if defaults.TrustsGateway {
		trust.AddTo(env)
	}
	env[profile.PathVariable] = env["PATH"]

	l := &launch{command: command, user: user}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		l.env = append(l.env, name+"="+env[name])
	}
	l.program, err = findProgram(command.GetArgs()[0], env["PATH"], dir)
	return l, err
}

func check(command *coppicev1.Command) error {
	if len(command.GetArgs()) == 0 || command.GetArgs()[0] == "" {
		return status.Error(codes.InvalidArgument, "the command is empty: name a program to run")
	}
	if proto.Size(command) > maxCommand {
		return status.Error(codes.InvalidArgument, "arguments and environment take more than 1 MiB: pass the data as a file or as input")
	}
	for i, arg := range command.GetArgs() {
		if strings.ContainsRune(arg, 0) {
			return status.Errorf(codes.InvalidArgument, "argument %d holds a NUL byte: pass binary data as a file or as input", i)
		}
	}
	for name, value := range command.GetEnv() {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(value, 0) {
			return status.Errorf(codes.InvalidArgument, "%.100q cannot be set: a variable needs a name without \"=\", and holds no NUL byte", name)
		}
	}
	return nil
}

// findProgram is exec.LookPath for a PATH and a directory that are not the daemon's.
func findProgram(name, searchPath, dir string) (string, error) {
	inDir := func(name string) string {
		if path.IsAbs(name) {
			return name
		}
		return dir + "/" + name
	}
	if strings.Contains(name, "/") {
		info, err := os.Stat(inDir(name))
		if err != nil && !isMissing(err) {
			return "", fault.Wrap(err, "run %.200q", inDir(name))
		}
		if err != nil || info.IsDir() {
			return "", status.Errorf(codes.InvalidArgument, "there is no program %.200q in the session: check the path; no shell is involved", name)
		}
		if info.Mode()&0o111 == 0 {
			return "", status.Errorf(codes.PermissionDenied, "%q is not executable: make it executable with chmod +x", name)
		}
		return inDir(name), nil
	}
	var notExecutable string
	for entry := range strings.SplitSeq(searchPath, ":") {
		program := inDir(path.Join(entry, name))
		switch info, err := os.Stat(program); {
		case fault.IsExhausted(err) || errors.Is(err, syscall.EIO):
			// Continuing could run a different program of the same name.
			return "", fault.Wrap(err, "look for %.200q in the session's PATH", name)
		case err != nil || !info.Mode().IsRegular():
		case info.Mode()&0o111 != 0:
			return program, nil
		default:
			notExecutable = cmp.Or(notExecutable, program)
		}
	}
	if notExecutable != "" {
		return "", status.Errorf(codes.PermissionDenied, "%q is not executable: make it executable with chmod +x", notExecutable)
	}
	return "", status.Errorf(codes.InvalidArgument, "there is no program %.200q in the session's PATH: install it, or use sh -c for a shell command", name)
}

// isMissing reports whether an error means that a path does not exist.
func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// start starts the process in a control group. On a terminal it leads a new session, and otherwise
// it is the only member of a new process group.
func (l *launch) start(groupFD int, files [3]int) (int, error) {
	onTerminal := l.command.GetTerminal() != nil
	attributes := &syscall.SysProcAttr{
		Credential:  &syscall.Credential{Uid: l.user.UID, Gid: l.user.GID, Groups: l.user.Groups},
		Setsid:      onTerminal,
		Setctty:     onTerminal,
		UseCgroupFD: true,
		CgroupFD:    groupFD,
	}
	if !onTerminal {
		id, release, err := newProcessGroup()
		if err != nil {
			return 0, fault.Wrap(err, "make the command's process group")
		}
		defer release()
		attributes.Setpgid, attributes.Pgid = true, id
	}
	pid, err := syscall.ForkExec(l.program, l.command.GetArgs(), &syscall.ProcAttr{
		Dir: l.command.GetCwd(), Env: l.env, Files: []uintptr{uintptr(files[0]), uintptr(files[1]), uintptr(files[2])}, Sys: attributes,
	})
	if errors.Is(err, fs.ErrNotExist) {
		return 0, status.Errorf(codes.InvalidArgument, "cannot run %q because its interpreter is missing: check its #! line, also for a CRLF ending", l.program)
	}
	return pid, fault.Wrap(err, "run %q as %s in %q", l.program, l.user.Name, l.command.GetCwd())
}
