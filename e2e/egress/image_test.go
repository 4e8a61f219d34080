package egress

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gofrs/flock"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/baseimage"
)

// ensureImage builds the base template with a browser and Node.js in it, once a machine.
func ensureImage() (string, error) {
	base, err := os.ReadFile(filepath.Join(stack.Checkout(), "internal", "baseimage", "recipe.sh"))
	if err != nil {
		return "", err
	}
	recipe := strings.NewReplacer("--include=", "--include=chromium,nodejs,npm,", `"$image" 1G`, `"$image" 2G`).Replace(string(base))
	sum := sha256.Sum256([]byte(recipe))
	path := filepath.Join(baseimage.CacheDir, fmt.Sprintf("clients-%x.ext4", sum[:6]))

	if err := os.MkdirAll(baseimage.CacheDir, 0o755); err != nil {
		return "", err
	}
	lock := flock.New(path + ".lock")
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer lock.Close()
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	scratch := path + ".building"
	if err := os.RemoveAll(scratch); err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	image := filepath.Join(scratch, "disk.ext4")
	cmd := exec.Command("/bin/sh", "-c", "umask 022\nmkdir \"${1%/*}\"\n"+recipe, "recipe.sh", filepath.Join(scratch, "tree"), image)
	cmd.Env = append(os.Environ(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	// In a namespace of its own, a build that is cut off leaves no mount behind.
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build the image with Chromium: %w\n%s", err, output[max(0, len(output)-2000):])
	}
	return path, os.Rename(image, path)
}
