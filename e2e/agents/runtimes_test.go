//go:build frameworks

package agents

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// siteAnswer is what the site says to a request without a token.
const siteAnswer = "e3b0c442"

// conda returns the directory that has a program from conda-forge, and the program's path.
func conda(t *testing.T, program string) (prefix, path string) {
	path, err := filepath.EvalSymlinks(tool(program))
	require.NoError(t, err)
	relative, err := filepath.Rel(tool("conda"), path)
	require.NoError(t, err)
	for filepath.Dir(relative) != "." {
		relative = filepath.Dir(relative)
	}
	return tool("conda", relative), path
}

// These runtimes have roots of their own, and arrive after the boot, with no package manager.
func TestFrameworkRuntimesTrustTheGateway(t *testing.T) {
	const url = "https://" + siteName + "/"
	for program, arguments := range map[string]string{
		"java":       "/tmp/Fetch.java " + url,
		"node":       `-e 'fetch("` + url + `").then(r => r.text()).then(console.log)'`,
		"python3.12": `-c 'from pip._vendor import requests; print(requests.get("` + url + `").text)'`,
		"ruby":       `-ropen-uri -e 'puts URI.open("` + url + `").read'`,
	} {
		t.Run(program, func(t *testing.T) {
			r := newRig(t)
			id := r.create("--allow", siteName)
			prefix, path := conda(t, program)
			r.coppice("cp", "--user", "root", prefix, id+":"+prefix)
			r.coppice("cp", "testdata/Fetch.java", id+":/tmp/")
			r.coppice("exec", id, "--", "sh", "-c", `echo "$0" >/tmp/fetch`, path+" "+arguments)
			for _, start := range []string{"sh", "sudo sh", "sudo -i sh", "sudo su - user --", "env -i bash -l"} {
				assert.Equal(t, siteAnswer, r.sh(id, start+" /tmp/fetch"), start)
			}
			if program == "java" {
				assert.Equal(t, siteAnswer, r.coppice("exec", "--env", "JAVA_TOOL_OPTIONS=-Xmx64m", id, "--", "sh", "/tmp/fetch"))
			}
		})
	}
}

func TestFrameworkAJDKOfTheImageNeedsNoVariable(t *testing.T) {
	r := newRig(t)
	id := r.create()
	prefix, java := conda(t, "java")
	r.coppice("cp", "--user", "root", prefix, id+":"+prefix)
	r.coppice("cp", "testdata/Fetch.java", id+":/tmp/")
	r.coppice("template", "build", "jdk", "--session", id, "--cold", "--env", "JAVA_HOME="+filepath.Dir(filepath.Dir(java)))

	id = r.create("--template", "jdk", "--allow", siteName)
	assert.Equal(t, siteAnswer, r.coppice("exec", id, "--", "env", "-i", java, "/tmp/Fetch.java", "https://"+siteName+"/"))
	assert.Regexp(t, `contains \d{3} entries`, r.sh(id, "$JAVA_HOME/bin/keytool -list -cacerts -storepass changeit"))
}
