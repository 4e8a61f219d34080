# Nothing outside the sandbox is changed, and no file call changes what is inside.
# Commands run, and can write to the sandbox's own disk.
package coppice.read_only

decision := deny("an opaque connection could carry a write") if {
	input.opaque
} else := deny($"{input.method} {input.path} could change something at {input.host}") if {
	input.action == "request"
	not reads
} else := data.coppice.builtin.decision

file_decision := deny("files may be read, but not changed")

deny(reason) := {"verdict": "deny", "rule": "read-only", "reason": reason}

reads if {
	input.method in {"GET", "HEAD", "OPTIONS"}
	not input.websocket
}

# Git fetches with a POST. On other hosts, such a path might lead to anything.
reads if {
	input.method == "POST"
	input.host in {"github.com", "gitlab.com"}
	regex.match(`^/[\w.-]+/[\w.-]+/git-upload-pack$|^(/[\w.-]+)+\.git/git-upload-pack$`, input.path)
	not startswith(input.path, "/api/")
}
