package prereq

import (
	"cmp"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// RedisServer names the installed server. Some distributions have only Valkey, a fork of Redis.
func RedisServer() string {
	if !installed("redis-server") && installed("valkey-server") {
		return "valkey-server"
	}
	return "redis-server"
}

// packageManager says how a family of distributions installs programs.
type packageManager struct {
	install string
	// renamed maps Debian's name of a package to this family's, where they differ.
	renamed map[string]string
}

// packageManagers begins with the one that is assumed on a host that has none of them.
var packageManagers = []packageManager{
	{"apt-get install --no-install-recommends", nil},
	{"dnf install", map[string]string{"redis-server": "valkey", "mount": "util-linux"}},
	{"zypper install", map[string]string{"redis-server": "valkey", "mount": "util-linux", "btrfs-progs": "btrfsprogs"}},
	{"pacman -S", map[string]string{"redis-server": "valkey", "mount": "util-linux"}},
}

// Programs checks that the system's programs are installed.
func Programs(runsRedis, runsNode, buildsImage bool) (string, error) {
	var all, missing []string
	need := func(needed bool, program, debianPackage string) {
		if needed {
			all = append(all, program)
		}
		if needed && !installed(program) {
			missing = append(missing, debianPackage)
		}
	}
	need(runsRedis, RedisServer(), "redis-server")
	need(runsNode, "mkfs.btrfs", "btrfs-progs")
	need(runsNode, "resize2fs", "e2fsprogs")
	need(runsNode, "losetup", "mount")
	need(buildsImage, "mmdebstrap", "mmdebstrap")
	if len(missing) > 0 {
		return "", fmt.Errorf("programs are missing: %s", howToInstall(missing))
	}
	return cmp.Or(strings.Join(all, ", "), "none are needed"), nil
}

func howToInstall(debianPackages []string) string {
	found := max(0, slices.IndexFunc(packageManagers, func(m packageManager) bool { return installed(strings.Fields(m.install)[0]) }))
	manager := packageManagers[found]
	var names, steps []string
	for _, name := range debianPackages {
		if name == "mmdebstrap" && found > 0 {
			steps = append(steps, "use Coppice's tarball, which has the base template that takes Debian's mmdebstrap to build")
		} else {
			names = append(names, cmp.Or(manager.renamed[name], name))
		}
	}
	if len(names) > 0 {
		steps = append(steps, "run `sudo "+manager.install+" "+strings.Join(names, " ")+"`")
	}
	return strings.Join(steps, ", and ")
}

func installed(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}
