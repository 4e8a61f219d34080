// Package initrd assembles the archive that a kernel boots from: a static program
// as /init, the modules that it must load, in order, in /modules, and those that it loads only for
// Docker in /docker-modules.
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

// Write writes the archive to path. The modules are file paths, as Modules returns them.
func Write(path, init string, modules, dockerModules []string) (err error) {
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
	return errors.Join(addModules(archive, "modules", modules), addModules(archive, "docker-modules", dockerModules), archive.Close(), buffered.Flush())
}

func addModules(archive *cpio.Writer, dir string, modules []string) error {
	if err := archive.WriteHeader(&cpio.Header{Name: dir, Mode: cpio.TypeDir | 0o700}); err != nil {
		return err
	}
	for i, module := range modules {
		if err := add(archive, fmt.Sprintf("%s/%04d-%s", dir, i, filepath.Base(module)), module); err != nil {
			return err
		}
	}
	return nil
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
