package trials

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed/minio"
)

// timeRestic backs up, from dir, the session's files and as much again as its process
// holds, and restores them without a cache.
func (f *fleet) timeRestic(dir string, fileBytes int) (backup, restore time.Duration, err error) {
	bucket, err := f.store.NewBucket()
	if err != nil {
		return 0, 0, err
	}
	run := func(program string, args ...string) error {
		cmd := exec.CommandContext(f.Ctx, program, args...)
		cmd.Env = []string{
			fmt.Sprintf("RESTIC_REPOSITORY=s3:%s/%s", f.store.URL, bucket["bucket"]), "RESTIC_PASSWORD=bench", "RESTIC_CACHE_DIR=" + filepath.Join(dir, "cache"),
			"AWS_ACCESS_KEY_ID=" + minio.User, "AWS_SECRET_ACCESS_KEY=" + f.store.Password, "AWS_EC2_METADATA_DISABLED=true",
		}
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", filepath.Base(program), err, output)
		}
		return nil
	}
	restic, source := filepath.Join(stack.Checkout(), ".tools", "restic"), filepath.Join(dir, "source")
	if err := errors.Join(
		run("python3", "-c", files, filepath.Join(source, "files"), fmt.Sprint(fileBytes)),
		run("python3", "-c", files, filepath.Join(source, "memory"), fmt.Sprint(journeyMemory)),
		run("sync"), run(restic, "init"),
	); err != nil {
		return 0, 0, err
	}
	if backup, err = rig.Timed(func() error { return run(restic, "backup", source) }); err != nil {
		return 0, 0, err
	}
	restore, err = rig.Timed(func() error {
		return run(restic, "restore", "latest", "--no-cache", "--target", filepath.Join(dir, "restored"))
	})
	return backup, restore, err
}
