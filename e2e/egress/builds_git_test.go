//go:build long

package egress

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAddClonesThroughTheGateway(t *testing.T) {
	r := shared(t)
	handler, repository := r.gitServer("")
	site := r.site(handler)
	commit := exec.CommandContext(r.ctx, "sh", "-ec", `git init -q -b main; mkdir docs; git config user.name a; git config user.email a@a.test
		for version in 1 2; do echo $version | tee docs/version >docs/notes.md; git add .; git commit -qm $version; git tag v$version; done
		git push -q --tags "$0" main; git rev-parse v1`, repository)
	commit.Dir = t.TempDir()
	first, err := commit.Output()
	require.NoError(t, err)

	log, err := r.build("cloned", fmt.Sprintf(`FROM template://base
ADD %[1]s /plain
ADD --checksum=%.8[2]s --exclude=*.md %[1]s#v1:docs /part
ADD --keep-git-dir %[1]s#main /kept
RUN echo said: $(ls -A /plain /part /kept) $(cat /plain/docs/version /part/version)
ADD --checksum=%.8[2]s %[1]s#v2 /wrong`, site.url("/repo.git"), first), "--allow", site.name)
	assert.Error(t, err)
	assert.Contains(t, log, "said: /kept: .git docs /part: version /plain: docs 2 1\n")
	assert.Contains(t, log, `line 6: the checksum of "repo.git" is`)
}
