package prereq

import (
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strings"

	"golang.org/x/mod/semver"

	"github.com/coppice/coppice/internal/database"
)

// oldest is the first version of a program that Coppice can use.
type oldest struct {
	name, version string
	// command prints the installed version.
	command []string
}

var (
	// The kernel must have LOOP_CONFIGURE, and mkfs.ext4 the option -d.
	kernel     = oldest{"Linux", "5.8", []string{"uname", "-r"}}
	e2fsprogs  = oldest{"e2fsprogs", "1.43", []string{"mkfs.ext4", "-V"}}
	mmdebstrap = oldest{"mmdebstrap", "0.7.5", []string{"mmdebstrap", "--version"}}

	versionNumber = regexp.MustCompile(`\d+\.\d+(\.\d+)?`)
)

// Versions checks the versions of the kernel and of the installed programs. Programs reports those
// that are missing.
func Versions(runsRedis, runsNode, buildsImage bool) (string, error) {
	var (
		found    []string
		problems []error
	)
	redis := oldest{"Redis", database.OldestRedis, []string{RedisServer(), "--version"}}
	for _, need := range []struct {
		oldest
		needed bool
	}{{kernel, runsNode}, {redis, runsRedis}, {e2fsprogs, runsNode}, {mmdebstrap, buildsImage}} {
		if !need.needed {
			continue
		}
		printed, _ := exec.Command(need.command[0], need.command[1:]...).CombinedOutput()
		version := versionNumber.FindString(string(printed))
		if version == "" {
			continue
		}
		found = append(found, need.name+" "+version)
		if semver.Compare("v"+version, "v"+need.version) < 0 {
			problems = append(problems, fmt.Errorf("this host has %s %s, and Coppice needs %s or later", need.name, version, need.version))
		}
	}
	if len(found) == 0 {
		return "none matter", nil
	}
	return strings.Join(found, ", "), errors.Join(problems...)
}
