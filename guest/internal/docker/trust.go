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
var pathInValue = regexp.MustCompile(`/[^\s"']+`)

// trustEnv returns the variables that name the sandbox's roots. In the sandbox itself, the programs
// that the extra ones are for find those roots by default.
func trustEnv() map[string]string {
	env := maps.Clone(trust.Env)
	for _, name := range []string{"CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "CARGO_HTTP_CAINFO"} {
		env[name] = env["SSL_CERT_FILE"]
	}
	return env
}

// settingsFiles are for programs that take their roots only from a file of settings. Each is named by
// its variable, and ROOTS stands for the roots' path.
var settingsFiles = map[string]string{"APT_CONFIG": `Acquire::https::CaInfo "ROOTS";`, "WGETRC": "ca_certificate = ROOTS"}

// mountTrust gives the container a copy of each file that the variables name.
func (b bundle) mountTrust(spec *specs.Spec) error {
	dir, files := b.path("trust"), map[string][]byte{}
	for _, value := range trustEnv() {
		for _, path := range pathInValue.FindAllString(value, -1) {
			if _, read := files[path]; read {
				continue
			}
			content, err := os.ReadFile(path)
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			files[path] = content
		}
	}
	for name, text := range settingsFiles {
		files[name] = []byte(strings.ReplaceAll(text, "ROOTS", trustMount+trust.Env["SSL_CERT_FILE"]) + "\n")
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
func withTrust(env []string) []string {
	add := func(name, value string) {
		if !slices.ContainsFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }) {
			env = append(env, name+"="+value)
		}
	}
	for name, value := range trustEnv() {
		env = slices.DeleteFunc(env, func(entry string) bool { return entry == name+"="+value })
		add(name, pathInValue.ReplaceAllString(value, trustMount+"$0"))
	}
	for name := range settingsFiles {
		add(name, filepath.Join(trustMount, name))
	}
	return env
}
