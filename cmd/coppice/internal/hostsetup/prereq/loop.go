package prereq

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	loopMajor = 7
	// loopFiles is how many of the host's loop devices a container can reach.
	loopFiles = 16384
)

// MakeLoopFiles creates device files for future loop devices in a container's /dev, where
// the kernel does not create them. It does nothing if /dev is a devtmpfs.
func MakeLoopFiles() error {
	found, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("devtmpfs"))
	if err != nil {
		return err
	}
	for _, mount := range found {
		if mount.Mountpoint == "/dev" {
			return nil
		}
	}
	// The minor numbers after each device's are reserved for its partitions.
	text, _ := os.ReadFile("/sys/module/loop/parameters/max_part")
	partitions, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	for number := range min(loopFiles, 1<<20/(partitions+1)) {
		path := fmt.Sprint("/dev/loop", number)
		err := unix.Mknod(path, unix.S_IFBLK|0o600, int(unix.Mkdev(loopMajor, uint32(number*(partitions+1)))))
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("make %s, which takes the capability MKNOD: %w", path, err)
		}
	}
	return nil
}
