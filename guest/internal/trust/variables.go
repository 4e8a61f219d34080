package trust

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/coppice/coppice/guest/internal/etc"
)

const (
	// javaOptions is read by every JVM, whatever starts it.
	javaOptions  = "JAVA_TOOL_OPTIONS"
	pamVariables = "/etc/environment"
)

// variables make programs that bundle their own roots use the system's.
var variables = map[string]string{
	"SSL_CERT_FILE":                    bundle,
	"REQUESTS_CA_BUNDLE":               bundle,
	"CURL_CA_BUNDLE":                   bundle,
	"GIT_SSL_CAINFO":                   bundle,
	"HTTPLIB2_CA_CERTS":                bundle,
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": bundle,
	"NODE_EXTRA_CA_CERTS":              anchor,
	"DENO_CERT":                        anchor,
	javaOptions:                        "-Djavax.net.ssl.trustStore=" + javaStore,
}

// AddTo sets the variables that an environment lacks. Options for Java are put before its own,
// which therefore win, unless it has set them to nothing.
func AddTo(env map[string]string) {
	for name, value := range variables {
		if own, set := env[name]; !set {
			env[name] = value
		} else if name == javaOptions && own != "" && !strings.Contains(own, value) {
			env[name] = value + " " + own
		}
	}
}

// publishVariables covers what starts with a new environment: login shells, sudo, and through PAM
// su, sshd and cron.
func publishVariables(env map[string]string) error {
	const header = "# Written by Coppice, so that programs trust its gateway.\n"
	names := slices.Sorted(maps.Keys(variables))
	old, _ := etc.Read(pamVariables)
	forShells, forPAM := []byte(header), []byte(nil)
	for _, name := range names {
		forShells = fmt.Appendf(forShells, "export %[1]s=\"${%[1]s-%[2]s}\"\n", name, variables[name])
		// PAM overrides what a program was given, so leave out what the file or the session sets.
		if _, own := env[name]; !own && !bytes.Contains(old, []byte(name+"=")) {
			forPAM = fmt.Appendf(forPAM, "%s=%s\n", name, variables[name])
		}
	}
	// Java's options can run code, so users who may have only some of sudo's commands cannot pass them.
	forSudo := fmt.Sprintf("%sDefaults env_keep += \"%s\"\nDefaults:root,user,%%sudo,%%wheel env_keep += %q\n",
		header, strings.Join(slices.DeleteFunc(names, func(name string) bool { return name == javaOptions }), " "), javaOptions)
	return errors.Join(
		etc.Replace("/etc/profile.d/00-coppice-trust.sh", forShells, 0o644),
		etc.Replace("/etc/sudoers.d/coppice-trust", []byte(forSudo), 0o440),
		etc.Append(pamVariables, forPAM),
	)
}
