package output

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	"golang.org/x/term"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/terminal"
)

// Warn prints a message on standard error. It escapes the text, which may come from a guest.
func Warn(format string, args ...any) {
	text := regexp.MustCompile(`(rpc error: code = \w+|connection error:) desc = `).ReplaceAllString(fmt.Sprintf(format, args...), "")
	fmt.Fprintln(os.Stderr, "coppice:", Escape(strings.TrimSpace(text), "\n\t"))
}

// Notify is Warn for the middle of a call, when the terminal may show a spinner or be in raw
// mode.
func Notify(text string) {
	begin, end := "", "\n"
	if canClearLine() {
		begin, end = clearLine, "\r\n"
	}
	fmt.Fprint(os.Stderr, begin+"coppice: "+Escape(text, "")+end)
}

// canClearLine reports whether standard error is a terminal that understands clearLine.
func canClearLine() bool {
	return term.IsTerminal(int(os.Stderr.Fd())) && terminal.SupportsEscapes(os.Stderr)
}
