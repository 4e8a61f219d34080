package rows

import (
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/e2b"
	"github.com/coppice/coppice/bench/rig"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const application = `
WORKDIR /app
COPY requirements.txt .
RUN mkdir lib && cp requirements.txt lib/
COPY version .
CMD ["sleep", "infinity"]
`

// rebuilds builds a Dockerfile again after its last copied file has changed, and has a session of
// the result read that file. The image has that many files more than the built-in template.
func rebuilds(files int) setup {
	return func(b *rig.Bench) (sample, error) {
		image, err := b.ServeImage(files, 40*units.KiB)
		if err != nil {
			return nil, err
		}
		dir, err := b.Scratch()
		if err == nil {
			err = b.BuildTemplate("rebuilt", dir, map[string]string{"Dockerfile": "FROM " + image + application, "requirements.txt": "", "version": ""})
		}
		return func() (time.Duration, error) {
			id, version := "", rand.Text()
			took, err := rig.Timed(
				func() error { return b.BuildTemplate("rebuilt", dir, map[string]string{"version": version}) },
				func() (err error) { id, err = b.Create(&v1.CreateSessionRequest{Template: "rebuilt"}); return err },
				func() error { return b.Exec(id, "grep", "-q", version, "version") })
			if id != "" {
				err = errors.Join(err, b.Remove(id))
			}
			return took, err
		}, err
	}
}

// sdkBuild takes the build's context, and the content of the file that changes.
const sdkBuild = `
import pathlib
from e2b import Template
context, version = %q, %q
pathlib.Path(context, "version").write_text(version)
Template.build(Template(file_context_path=context).from_base_image().run_cmd("mkdir lib").copy("version", "version"), "rebuilt-by-sdk")
built = Sandbox.create("rebuilt-by-sdk")
built.commands.run(f"grep -q {version} version")
`

// rebuildsInSDK is rebuilds by E2B's Template.build, on its default image.
func rebuildsInSDK(b *rig.Bench) (sample, error) {
	sdk, err := e2b.Start(b.Ctx, b.Stack)
	if err != nil {
		return nil, err
	}
	b.Later(sdk.Close)
	dir, err := b.Scratch()
	return func() (time.Duration, error) {
		took, err := sdk.Run(fmt.Sprintf(sdkBuild, dir, rand.Text()))
		if err == nil {
			_, err = sdk.Run("built.kill()")
		}
		return took, err
	}, err
}
