package teams

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// TestConsoleInChromium runs the scripts in testdata/console. If COPPICE_TEST_SCREENSHOTS
// names a directory, they save every page there: light, dark and narrow.
func TestConsoleInChromium(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	chromium, err := exec.LookPath("chromium")
	require.NoError(t, err, "run `make test-deps`")
	announced, err := theStack.Command(tm.ctx, "up", "--detach", "--data-dir", theStack.DataDir).CombinedOutput()
	require.NoError(t, err, "%s", announced)

	node := exec.CommandContext(tm.ctx, filepath.Join(stack.Checkout(), ".tools", "node"), "--test-reporter=spec", "testdata/console/all.mjs")
	node.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "COPPICE_") && !strings.HasPrefix(variable, "COPPICE_TEST_")
	})
	sink, received := tm.sink()
	node.Env = append(node.Env, "SINK="+sink, "COPPICE_DATA_DIR="+theStack.DataDir, "COPPICE="+theStack.Program, "CHROMIUM="+chromium, "SCRATCH="+t.TempDir(),
		"LINK_OF_UP="+string(regexp.MustCompile(`http://console\.\S+`).Find(announced)),
		"ADMIN="+tm.admin.secret, "VIEWER="+tm.viewer.secret, "STRANGER="+newTeam(t).admin.secret,
		"DEVELOPER="+tm.key(&v1.CreateKeyRequest{Name: "agent"}).secret,
		"APPROVER="+tm.key(&v1.CreateKeyRequest{Name: "reviewer", Role: v1.Role_ROLE_APPROVER}).secret)
	output, err := node.CombinedOutput()
	require.NoError(t, err, "%s", output)
	t.Logf("%s", output)
	require.Equal(t, []string{"POST <i>first</i> password=hunter2", "POST second"}, received.all())
}

func TestUpKeepsTheSignInLinkOutOfTheJournal(t *testing.T) {
	t.Parallel()
	journal, err := os.Create(filepath.Join(t.TempDir(), "journal"))
	require.NoError(t, err)
	defer journal.Close()
	var stream syscall.Stat_t
	require.NoError(t, syscall.Stat(journal.Name(), &stream))

	// This is how systemd tells a unit where its output goes.
	up := theStack.Command(t.Context(), "up", "--detach", "--data-dir", theStack.DataDir)
	up.Stdout, up.Stderr, up.Env = journal, journal, append(up.Env, fmt.Sprintf("JOURNAL_STREAM=%d:%d", stream.Dev, stream.Ino))
	require.NoError(t, up.Run())
	output, err := os.ReadFile(journal.Name())
	require.NoError(t, err)
	require.Contains(t, string(output), "`coppice console` prints")
	require.NotContains(t, string(output), "code=")
}
