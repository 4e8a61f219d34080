package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"strconv"
	"strings"
)

var (
	// gitSource matches the addresses that name a repository instead of a file.
	gitSource  = regexp.MustCompile(`^(git://|ssh://|[\w.-]+@[\w.-]+:|https?://[^?#]*\.git([?#]|$))`)
	commitForm = regexp.MustCompile(`^[0-9a-f]{4,64}$`)
)

// cloneScript takes a directory, a URL, a ref and whether to keep .git. It prints the commit.
const cloneScript = `export GIT_TERMINAL_PROMPT=0
git init -q -- "$1"
cd "$1"
git remote add -- origin "$2"
git fetch -q --depth=1 -- origin "$3"
git checkout -q FETCH_HEAD
git submodule -q update --init --recursive --depth=1
git rev-parse HEAD
"$4" || find . -name .git -prune -exec rm -rf {} +`

func checkRepository(address string) error {
	if repository, _, _ := strings.Cut(address, "#"); !isURL(address) {
		return errors.New("ADD reads Git repositories only over HTTP or HTTPS")
	} else if strings.Contains(repository, "?") {
		return errors.New("a query in a repository's URL is not supported: write URL#REF:DIRECTORY")
	}
	return nil
}

// newClone describes URL#REF:DIRECTORY, with an optional commit that it must have.
func (b *Builder) newClone(address, commit string, keepGitDir bool) (*download, error) {
	if commit != "" && !commitForm.MatchString(commit) {
		return nil, fmt.Errorf("the checksum %q is not a commit's hash in lower-case hexadecimal digits", commit)
	}
	repository, fragment, _ := strings.Cut(address, "#")
	ref, dir, _ := strings.Cut(fragment, ":")
	return &download{
		b: b, name: path.Base(repository), part: dir, inputs: []any{repository, keepGitDir}, checksum: commit,
		get: func(ctx context.Context, in *Stage, path string) (string, error) {
			return in.output(ctx, "/bin/sh", "-ec", cloneScript, "clone", path, repository, cmp.Or(ref, "HEAD"), strconv.FormatBool(keepGitDir))
		},
	}, nil
}
