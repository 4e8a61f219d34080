//go:build long

package agents

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestE2BBuilds(t *testing.T) { requirePassed(t, newRig(t).python("testdata/builds.py")) }

func TestABuildThatFailsSaysWhere(t *testing.T) {
	r := newRig(t)
	for text, said := range map[string]string{
		"FROM scratch\n\nONBUILD FETCH x":                      "line 3: .*unknown instruction: FETCH",
		"FROM scratch\nRUN --mount=type=ssh,required true":     "line 2: RUN --mount=type=ssh is not supported",
		"FROM template://base\nUSER nobody-here":               `there is no user "nobody-here"`,
		"FROM scratch\nFETCH x":                                "line 2: .*unknown instruction: FETCH",
		"FROM template://base\nRUN echo oh; exit 3":            "oh\n.*line 2: the command ended with code 3",
		"FROM template://base\nCOPY ../../etc/passwd /escaped": `line 2: there is no "../../etc/passwd"`,
	} {
		assert.Regexp(t, said, r.refused("template", "build", "broken", "--dockerfile", filepath.Join(write(t, map[string]string{"Dockerfile": text}), "Dockerfile")))
	}
	id := r.create()
	assert.Contains(t, r.refused("template", "build", "broken", "--session", id, "--start", "echo no config; exit 2", "--ready", "false"), `code 2, and says "no config"`)
	assert.Contains(t, r.refused("template", "build", "broken", "--session", id, "--start", "true", "--ready", "false", "--ready-timeout", "1s"), "has not passed in 1s")
	assert.Contains(t, r.refused("create", "--template", "broken"), "there is no template")
}
