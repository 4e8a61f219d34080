package builder

import (
	"archive/tar"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// None of these may reach the API, for which the builder has no client.
func TestWhatIsRefusedWithItsLine(t *testing.T) {
	for instruction, why := range map[string]string{
		"RUN --device=gpu true":                                            "RUN --device is not supported",
		"RUN --mount=type=ssh,required true":                               "type=ssh is not supported",
		"RUN --mount=type=tmpfs,target=/ true":                             "nothing can be mounted at /",
		"RUN --mount=type=disk,target=/a true":                             `unsupported mount type "disk"`,
		"RUN " + strings.Repeat("--mount=type=tmpfs,target=/a ", 65) + "a": "may have 64 mounts",
		"COPY --from=later a b\nFROM scratch AS later":                     `the stage "later" must come before`,
		"COPY https://a.test/b c":                                          "use ADD",
		"COPY --chmod=17777 a b":                                           "neither octal",
		"COPY --exclude=[ a b":                                             `the pattern "["`,
		"ADD git@a.test:b.git c":                                           "only over HTTP or HTTPS",
		"ADD https://a.test/b.git?tag=v1 c":                                "write URL#REF:DIRECTORY",
		"ADD --checksum=md5:00 https://a.test/b c":                         "is not sha256:",
		"ADD --checksum=sha256:00 a b":                                     "needs one source, which is a URL",
		"ONBUILD RUN --device=gpu true":                                    "RUN --device is not supported",
	} {
		var log strings.Builder
		_, err := (&Builder{Log: &log, Spec: &coppicev1.TemplateSpec{Architecture: "arm64"}}).FromDockerfile(t.Context(), Dockerfile{Text: strings.NewReader("FROM scratch AS first\n" + instruction), Target: "first"})
		assert.ErrorContains(t, err, "line 2: ", instruction)
		assert.ErrorContains(t, err, why)
	}
}

func TestSymbolicModes(t *testing.T) {
	chmod, err := parseMode("u=rwX,go=rX,g+s")
	require.NoError(t, err)
	file, dir := &tar.Header{Typeflag: tar.TypeReg, Mode: 0o600}, &tar.Header{Typeflag: tar.TypeDir, Mode: 0o600}
	chmod(file)
	chmod(dir)
	assert.Equal(t, []int64{0o2644, 0o2755}, []int64{file.Mode, dir.Mode})
}
