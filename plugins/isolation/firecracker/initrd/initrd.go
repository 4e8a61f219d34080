// Package initrd assembles the archive that a kernel boots from: a static program
// as /init, and the modules that it must load, in order, in /modules.
package initrd

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/cavaliergopher/cpio"
)

// Write writes the archive to path. modules are file paths, as Modules returns them.
func Write(path, init string, modules []string) (err error) {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	buffered := bufio.NewWriter(file)
	archive := cpio.NewWriter(buffered)
	if err := add(archive, "init", init); err != nil {
		return err
	}
	if err := archive.WriteHeader(&cpio.Header{Name: "modules", Mode: cpio.TypeDir | 0o700}); err != nil {
		return err
	}
	for i, module := range modules {
		if err := add(archive, fmt.Sprintf("modules/%04d-%s", i, filepath.Base(module)), module); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), buffered.Flush())
}

func add(archive *cpio.Writer, name, source string) error {
	file, err := os.Open(source)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := archive.WriteHeader(&cpio.Header{Name: name, Mode: cpio.TypeReg | 0o555, Size: info.Size()}); err != nil {
		return err
	}
	_, err = io.Copy(archive, file)
	return err
}
