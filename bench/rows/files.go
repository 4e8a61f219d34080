package rows

import (
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/coppice/coppice/bench/e2b"
	"github.com/coppice/coppice/bench/rig"
)

const filesBySDK, filesByCopy = 1000, 20_000

//go:embed small_files.py
var smallFilesScript string

// checkAndRemove makes sure that all the small files have arrived, and then makes room for the next sample's.
func checkAndRemove(b *rig.Bench, id string, count int) error {
	return b.Exec(id, "sh", "-ec", `[ "$(find small -type f | wc -l)" = "$0" ]; rm -r small`, strconv.Itoa(count))
}

// writtenInside is the floor of an upload: a process that is in the session has the files in memory.
func writtenInside(count int) series {
	return series{"written inside", func(b *rig.Bench) (sample, error) {
		id, err := b.Subject(0, nil)
		return func() (took time.Duration, err error) {
			var printed strings.Builder
			if err = b.ExecTo(&printed, id, "python3", "-c", smallFilesScript, strconv.Itoa(count)); err == nil {
				_, err = fmt.Sscan(printed.String(), &took)
			}
			return took, errors.Join(err, checkAndRemove(b, id, count))
		}, err
	}}
}

func writeFilesInSDK(b *rig.Bench) (sample, error) {
	sdk, err := e2b.Start(b.Ctx, b.Stack)
	if err != nil {
		return nil, err
	}
	b.Later(sdk.Close)
	_, err = sdk.Run(fmt.Sprintf("%s\nfiles = small_files(%d)", smallFilesScript, filesBySDK))
	return func() (time.Duration, error) {
		took, err := sdk.Run("sandbox.files.write_files(files)")
		return took, errors.Join(err, checkAndRemove(b, sdk.SandboxID, filesBySDK))
	}, err
}

func copySmallFiles(b *rig.Bench) (sample, error) {
	dir, err := b.Scratch()
	if err != nil {
		return nil, err
	}
	write := exec.CommandContext(b.Ctx, "python3", "-c", smallFilesScript, strconv.Itoa(filesByCopy))
	if write.Dir = dir; write.Run() != nil {
		return nil, errors.New("python3 could not write the files to copy")
	}
	id, err := b.Subject(0, nil)
	return func() (time.Duration, error) {
		took, err := rig.Timed(func() error {
			_, err := b.Coppice(b.Ctx, "cp", filepath.Join(dir, "small"), id+":")
			return err
		})
		return took, errors.Join(err, checkAndRemove(b, id, filesByCopy))
	}, err
}
