# A person is asked before a request, a tool call or a file call that could change
# something. Commands run, and can write to the sandbox's own disk.
package coppice.ask_before_write

decision := data.coppice.builtin.decision if {
	data.coppice.builtin.decision.verdict == "deny"
} else := {"verdict": "deny", "rule": "ask-before-write", "reason": "an opaque connection could carry a write that nobody is asked about"} if {
	input.opaque
} else := ask("nothing that is sent through a WebSocket will be asked about") if {
	input.websocket
} else := ask("the request could change something") if {
	input.action == "request"
	not reads
} else := data.coppice.builtin.decision

# A name is only the server's word for what a tool does.
tool_decision := {"verdict": "allow", "rule": "ask-before-write"} if {
	regex.match(`^(get|list|read|search|find|describe)([_.A-Z-]|$)`, input.tool)
} else := ask("the tool could change something")

file_decision := ask("the call changes a file")

ask(reason) := {"verdict": "ask", "rule": "ask-before-write", "reason": reason, "uninspected": object.get(input, "websocket", false)}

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
