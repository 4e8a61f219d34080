package files

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/archive"
)

const (
	userAttributes    = "user."
	maxAttributeBytes = 16 << 10
)

// attributesOf returns the extended attributes that the user may read. It follows symbolic links.
func attributesOf(name string) map[string]string {
	// Few files have any, and resolving a path takes a system call for each of its parts.
	if size, _ := unix.Listxattr(name, nil); size <= 0 {
		return nil
	}
	name, _ = filepath.EvalSymlinks(name)
	all, _ := archive.Attributes(name)
	shown, room := map[string]string{}, maxAttributeBytes
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if rest, ok := strings.CutPrefix(key, userAttributes); ok && len(key)+len(all[key]) <= room {
			shown[validUTF8(rest)], room = validUTF8(all[key]), room-len(key)-len(all[key])
		}
	}
	return shown
}

// metadata is what an upload sets besides the content.
type metadata struct {
	mode       *uint32
	attributes map[string]string
}

// apply sets the metadata of a new file.
func (m metadata) apply(file *os.File) error {
	for key, value := range m.attributes {
		if err := unix.Fsetxattr(int(file.Fd()), userAttributes+key, []byte(value), 0); err != nil {
			return os.NewSyscallError("set the attribute "+key, err)
		}
	}
	if m.mode == nil {
		return nil
	}
	// Another user's file can be written, but keeps its mode.
	if err := unix.Fchmod(int(file.Fd()), *m.mode); !errors.Is(err, unix.EPERM) {
		return err
	}
	return nil
}

// replace sets the metadata of an existing file, which loses its own user attributes.
func (m metadata) replace(file *os.File) error {
	old, _ := archive.Attributes(file.Name())
	for key := range old {
		if strings.HasPrefix(key, userAttributes) {
			if err := unix.Fremovexattr(int(file.Fd()), key); err != nil {
				return os.NewSyscallError("remove the attribute "+key, err)
			}
		}
	}
	return m.apply(file)
}
