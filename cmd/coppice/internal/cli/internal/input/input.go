// Package input reads secrets and text files from the user.
package input

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/internal/textfile"
)

// MaxSecret is the API's limit on a secret's value, in bytes.
const MaxSecret = 16 << 10

// maxTextFile is larger than any policy or input that the API accepts.
const maxTextFile = 1 << 20

// ReadSecret reads a secret from standard input, without the line breaks that an editor or
// `echo` adds. On a terminal it prompts, and does not echo.
func ReadSecret(ctx context.Context, prompt string) (value []byte, err error) {
	if term.IsTerminal(int(os.Stdin.Fd())) {
		ctx, stop := command.Interruptible(ctx)
		defer stop()
		value, err = ReadHidden(ctx, os.Stdin, prompt+": ")
	} else {
		value, err = io.ReadAll(io.LimitReader(os.Stdin, 4*MaxSecret)) // UTF-16 takes twice the room.
	}
	value = bytes.Trim(textfile.Decode(value), "\r\n")
	switch {
	case err != nil:
		return nil, err
	case len(value) == 0:
		return nil, errors.New("standard input held no value: pipe one in, or type it")
	case len(value) > MaxSecret:
		return nil, fmt.Errorf("a secret's value has at most %s", output.Size(MaxSecret))
	}
	return value, nil
}

// ReadHidden prompts for a line on a terminal, without echo. If ctx ends first, it turns echo
// back on.
func ReadHidden(ctx context.Context, tty *os.File, prompt string) ([]byte, error) {
	fd := int(tty.Fd())
	before, err := term.GetState(fd)
	if err != nil {
		return nil, err
	}
	fmt.Fprint(os.Stderr, output.Escape(prompt, ""))
	defer fmt.Fprintln(os.Stderr)

	var line []byte
	done := make(chan error, 1)
	go func() {
		var err error
		line, err = term.ReadPassword(fd)
		done <- err
	}()
	select {
	case err := <-done:
		return line, err
	case <-ctx.Done():
		return nil, cmp.Or(term.Restore(fd, before), context.Cause(ctx))
	}
}

// ReadText reads a file, or standard input for "-", and converts it to UTF-8.
func ReadText(path string) (text []byte, err error) {
	file := os.Stdin
	if path != "-" {
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	if text, err = io.ReadAll(io.LimitReader(file, maxTextFile+1)); err != nil {
		return nil, err
	}
	if len(text) > maxTextFile {
		return nil, fmt.Errorf("%s is over 1 MiB", file.Name())
	}
	if text = textfile.Decode(text); !utf8.Valid(text) {
		return nil, fmt.Errorf("%s is not UTF-8: save it in that encoding", file.Name())
	}
	return text, nil
}

// ReadShortText reads a file of at most MaxSecret bytes, without the white space around its
// text.
func ReadShortText(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, MaxSecret+1))
	text := strings.TrimSpace(string(textfile.Decode(content)))
	if err == nil && (text == "" || len(content) > MaxSecret || text != strings.ToValidUTF8(text, "")) {
		err = fmt.Errorf("%s must hold up to %s of text in UTF-8", path, output.Size(MaxSecret))
	}
	return text, err
}
