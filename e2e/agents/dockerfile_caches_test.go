//go:build long

package agents

import (
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// inOrganisation runs the command line in a new organisation, and returns all that it prints.
func (r *rig) inOrganisation(name string) func(args ...string) (string, error) {
	key := r.coppice("org", "create", name)
	return func(args ...string) (string, error) {
		cmd := r.Command(r.ctx, args...)
		cmd.Env = append(cmd.Env, "COPPICE_API_KEY="+key)
		output, err := cmd.CombinedOutput()
		return strings.TrimSpace(string(output)), err
	}
}

func TestACacheMountIsItsOrganisations(t *testing.T) {
	r := newRig(t)
	ours, theirs := r.inOrganisation("caching"), r.inOrganisation("not-caching")
	dir := write(t, map[string]string{"Dockerfile": `FROM template://base
USER root
ARG WORD
RUN --mount=type=cache,id=words,target=/a,sharing=locked --mount=type=cache,target=/empty --mount=type=cache,target=/also-empty \
    echo $WORD >>/a/words; test $WORD != failed
RUN --mount=type=cache,id=words,target=/b,ro --mount=type=cache,id=other,target=/a echo said: $(cat /b/words) $(ls /a); ! touch /b/denied
`})
	build := func(coppice func(...string) (string, error), word string, more ...string) []string {
		log, err := coppice(slices.Concat([]string{"template", "build", "words", "--build-arg", "WORD=" + word}, dockerfileFlags(dir, more...))...)
		require.Equal(t, word == "failed", err != nil, log)
		return said(log)
	}
	assert.Equal(t, []string{"one"}, build(ours, "one"))
	build(ours, "failed")
	assert.Equal(t, []string{"one failed two"}, build(ours, "two"))
	assert.Equal(t, []string{"other"}, build(theirs, "other"))
	assert.Equal(t, []string{"anew"}, build(ours, "anew", "--no-cache"))
	listed, err := ours("template", "ls", "-a")
	require.NoError(t, err)
	assert.Equal(t, 4, strings.Count(listed, "build-cache/mount-"), listed)
}

func TestACachedStepHoldsNothingOfItsMounts(t *testing.T) {
	r := newRig(t)
	r.smallImage("erasing", v1.Config{})
	dir := write(t, map[string]string{"bound": strings.Repeat("a bound file ", 1000), "Dockerfile": `FROM template://erasing AS seed
RUN mkdir /seed && echo seeded >/seed/note && ln -s /not/there /link
FROM seed
RUN --mount=target=/link/context,rw --mount=type=cache,from=seed,source=/seed,target=/cache <<END
set -e
echo said: $(cat /cache/note) $(ls /not/there/context)
busybox yes a cached file | busybox head -c 100000 >/cache/0
for i in $(busybox seq 400); do cat /cache/0 >/cache/$i; cat /bin/busybox | busybox head -c 5000 >/between-$i; busybox sync /cache/$i /between-$i; done
busybox dd if=/dev/null of=/link/context/bound conv=notrunc,fsync
echo a kept file >/erased-mounts
END
`})
	assert.Equal(t, []string{"seeded Dockerfile bound"}, said(r.build("erased", dockerfileFlags(dir, "--disk", "272MiB")...)))
	// No other test has a disk of this size.
	var steps int
	for template, err := range r.ListTemplates(r.ctx, &coppicev1.ListTemplatesRequest{}) {
		require.NoError(t, err)
		if template.GetSize().GetDiskBytes() != 272<<20 || strings.Contains(strings.Join(template.GetNames(), " "), "mount-") {
			continue
		}
		if id := r.create("--template", template.GetDigest()); r.diskHolds(id, "a kept file") {
			steps++
			assert.False(t, r.diskHolds(id, "a bound file"), template.GetNames())
			assert.False(t, r.diskHolds(id, "a cached file"), template.GetNames())
			assert.Empty(t, r.sh(id, "find /not /cache /.coppice* 2>/dev/null || true"))
		}
	}
	assert.Equal(t, 2, steps, "the step and the template")
}
