package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// mostOpenFiles stops a process whose limit is too high to reach in a test.
const mostOpenFiles = 20_000

// fileHog opens files until it may not, prints how many descriptors it has and
// its limit, and keeps them in the background.
const fileHog = `
import errno, os, resource, sys, tempfile, time
os.chdir(tempfile.mkdtemp())
most, fd = int(sys.argv[1]), 0
try:
    while fd + 1 < most:
        fd = os.open(str(fd), os.O_CREAT | os.O_RDWR)
except OSError as error:
    assert error.errno == errno.EMFILE, error
print(fd + 1, min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[0]), flush=True)
os.close(1)
os.close(2)
if os.fork() == 0:
    time.sleep(9999)
`

// hogFiles runs several of fileHog at once, after a shell command, and returns what each printed.
func (s session) hogFiles(count int, first string) []string {
	s.t.Helper()
	script := fmt.Sprintf(`%s; for i in {1..%d}; do python3 -S -c "$0" %d & done | head -n %[2]d`, first, count, mostOpenFiles)
	output, exit := s.exec(&v1.Command{User: "root", Args: []string{"bash", "-c", script, fileHog}})
	require.Zero(s.t, exit.GetCode(), output)
	lines := strings.Split(output, "\n")
	require.Len(s.t, lines, count, output)
	return lines
}

func TestAProcessOpensAsManyFilesAsItIsTold(t *testing.T) {
	for name, c := range map[string]struct {
		count int
		first string
	}{
		"two at the soft limit":  {2, "true"},
		"root at the hard limit": {1, `ulimit -n 1048576 2>/dev/null || ulimit -n hard`},
	} {
		t.Run(name, func(t *testing.T) {
			s := shared(t).create()
			for _, line := range s.hogFiles(c.count, c.first) {
				opened, told, _ := strings.Cut(line, " ")
				assert.Equal(t, told, opened)
			}
			s.sh("python3 -c 'import json'")
		})
	}
}

func TestPromise11ProcessesThatTakeEveryDescriptor(t *testing.T) {
	checkIsolatedFromNeighbour(shared(t), nil, func(s session) {
		// Most hosts allow far more than a test can fill.
		for _, pid := range s.awaitSandboxes(1)[0].PIDs {
			var limit unix.Rlimit
			if unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &limit) == nil && limit.Max > mostOpenFiles {
				_ = unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: mostOpenFiles, Max: mostOpenFiles}, nil) // It may have ended.
			}
		}
		token := s.mark()
		s.snapshot(full)
		for _, line := range s.hogFiles(4, "true") {
			opened, _, _ := strings.Cut(line, " ")
			_, err := strconv.Atoi(opened)
			require.NoError(t, err, line)
		}
		s.eventually(func(c *assert.CollectT) {
			result, err := s.Run(s.ctx, s.id, bash("cat /etc/skel/.[a-z]* /etc/*release"), client.Streams{})
			require.NoError(c, err)
			assert.Zero(c, result.Exit.GetCode())
		})
		s.snapshot(full)
		s.requireMark(token)
	})
}

func TestACommandThatCannotStartNamesTheCause(t *testing.T) {
	s := shared(t).create()
	s.sh("mkdir bin; touch bin/plain; ln -s loop loop")
	start := func(command *v1.Command) error { return errorOf(s.Start(s.ctx, s.id, command)) }
	refused(t, start(&v1.Command{Args: []string{"plain"}, Env: map[string]string{"PATH": "bin"}}), codes.PermissionDenied, "not executable")
	refused(t, start(&v1.Command{Args: []string{"./loop"}}), codes.InvalidArgument, "symbolic links")
	refused(t, start(&v1.Command{Args: []string{"true"}, Cwd: "loop"}), codes.InvalidArgument, "symbolic links")

	// The daemon can open nothing more once its limit is below what it has open.
	s.sh("sudo prlimit --pid 1 --nofile=3:")
	refused(t, start(bash("true")), codes.ResourceExhausted, "too many open files")
}
