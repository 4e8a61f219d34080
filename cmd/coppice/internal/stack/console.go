package stack

import (
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
)

// offerConsole prints a link with the operator's rights, but not for the journal's readers.
func (s *stack) offerConsole(ctx context.Context, access client.Config) {
	if stderrIsJournal() {
		s.say("`coppice console` prints a link that signs in to the console.")
	} else if link, err := consoleLink(ctx, access); err != nil {
		s.say("Warning: there is no link to the console: %s.", status.Convert(err).Message())
	} else {
		s.say("This signs in to the console once, and `coppice console` prints another: %s", link)
	}
}

// stderrIsJournal compares the stream, since a desktop's terminals inherit systemd's variable.
func stderrIsJournal() bool {
	var stream unix.Stat_t
	return unix.Fstat(unix.Stderr, &stream) == nil && os.Getenv("JOURNAL_STREAM") == fmt.Sprintf("%d:%d", stream.Dev, stream.Ino)
}

func consoleLink(ctx context.Context, access client.Config) (string, error) {
	api, err := client.New(access)
	if err != nil {
		return "", err
	}
	defer api.Close()
	ctx, cancel := context.WithTimeout(ctx, callTime)
	defer cancel()
	return api.ConsoleLink(ctx)
}
