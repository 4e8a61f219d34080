package files

import (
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

func setAttributes(file *os.File, attributes map[string]string) error {
	for key, value := range attributes {
		if err := unix.Fsetxattr(int(file.Fd()), userAttributes+key, []byte(value), 0); err != nil {
			return os.NewSyscallError("set the attribute "+key, err)
		}
	}
	return nil
}
