package rows

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/coppice/coppice/bench/image"
	"github.com/coppice/coppice/bench/rig"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// largeImage is what the row and its baseline share. The row's setup runs first.
type largeImage struct{ layers []string }

var theImage largeImage

func (l *largeImage) imported(b *rig.Bench) (sample, error) {
	goRoot, err := b.GoRoot()
	if err != nil {
		return nil, err
	}
	dir, err := b.Scratch()
	if err != nil {
		return nil, err
	}
	l.layers, err = image.Write(dir, goRoot)
	return func() (time.Duration, error) {
		// An organisation that has seen the image would have nothing to store.
		org := "import-" + strings.ToLower(rand.Text()[:8])
		if _, err := b.Organisations.CreateOrganisation(b.Ctx, &v1.CreateOrganisationRequest{Name: org}); err != nil {
			return 0, err
		}
		key, err := b.Keys.CreateKey(b.Ctx, &v1.CreateKeyRequest{Organisation: org, Name: "bench", Role: v1.Role_ROLE_DEVELOPER})
		if err != nil {
			return 0, err
		}
		coppice := func(args ...string) func() error {
			cmd := b.Command(b.Ctx, args...)
			cmd.Env = append(cmd.Env, "COPPICE_API_KEY="+key.GetSecret())
			return quietly(cmd)
		}
		took, err := rig.Timed(coppice("template", "build", "large", "--image", dir), coppice("run", "--template", "large", "--", image.Program))
		return took, errors.Join(err, coppice("template", "rm", "large")())
	}, err
}

func (l *largeImage) untarred(b *rig.Bench) (sample, error) {
	return func() (time.Duration, error) {
		dir, err := b.Scratch()
		if err != nil {
			return 0, err
		}
		var steps []func() error
		for _, layer := range l.layers {
			steps = append(steps, quietly(exec.CommandContext(b.Ctx, "tar", "--xattrs", "-xzf", layer, "-C", dir)))
		}
		took, err := rig.Timed(steps...)
		return took, errors.Join(err, os.RemoveAll(dir))
	}, nil
}

// quietly returns a step that runs a command, and shows its output only if it fails.
func quietly(cmd *exec.Cmd) func() error {
	return func() error {
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", cmd, err, output)
		}
		return nil
	}
}
