package docker

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/coppice/coppice/guest/internal/trust"
)

// trustMount is under /dev, which is never part of an image. Mounting over the image's own roots
// would make update-ca-certificates fail, and with it the installation of packages.
const trustMount = "/dev/.coppice"

// pathInValue matches the files that a variable names.
var pathInValue = regexp.MustCompile(`/\S+`)

// settingsFiles are for programs that take other roots only from a file of settings, by the variable
// that names the file.
var settingsFiles = map[string]string{"APT_CONFIG": `Acquire::https::CaInfo "ROOTS";`, "WGETRC": "ca_certificate = ROOTS"}

// sandboxTrust returns the variables that the sandbox's own programs get, and its roots' path in a
// container.
func sandboxTrust() (variables map[string]string, roots string) {
	variables = map[string]string{}
	trust.AddTo(variables)
	return variables, trustMount + variables["SSL_CERT_FILE"]
}

// mountTrust gives the container a copy of each file that the variables name.
func (b bundle) mountTrust(spec *specs.Spec) error {
	variables, roots := sandboxTrust()
	dir, files := b.path("trust"), map[string][]byte{}
	for _, value := range slices.Compact(slices.Sorted(maps.Values(variables))) {
		path := pathInValue.FindString(value)
		if content, err := os.ReadFile(path); err == nil {
			files[path] = content
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for name, text := range settingsFiles {
		files[name] = []byte(strings.Replace(text, "ROOTS", roots, 1) + "\n")
	}
	for path, content := range files {
		path = filepath.Join(dir, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644)); err != nil {
			return err
		}
	}
	spec.Mounts = append(spec.Mounts, specs.Mount{Destination: trustMount, Type: "bind", Source: dir, Options: []string{"bind", "ro"}})
	return nil
}

// withTrust adds the variables to a process's. It keeps one that is set, unless that only names the
// system's roots, as in distroless images.
func withTrust(entries []string) []string {
	variables, roots := sandboxTrust()
	env := map[string]string{"CARGO_HTTP_CAINFO": roots}
	for name := range settingsFiles {
		env[name] = filepath.Join(trustMount, name)
	}
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	trust.AddTo(env)
	for name, value := range variables {
		if rest, found := strings.CutPrefix(env[name], value); found {
			env[name] = pathInValue.ReplaceAllString(value, trustMount+"$0") + rest
		}
	}
	entries = nil
	for _, name := range slices.Sorted(maps.Keys(env)) {
		entries = append(entries, name+"="+env[name])
	}
	return entries
}
