// Package agenttools offers sessions to an agent as tools of the Model Context Protocol.
//
// This package serves Coppice's own programs, and its Go API may change in any release.
package agenttools

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const instructions = `Coppice gives you Linux computers, called sessions, that keep their files and processes between calls.
Make one with create, and pass its id to the other tools. Mistakes are cheap: undo takes back a command,
and fork tries several ways at once. Delete the sessions that you no longer need.`

type tools struct {
	*client.Client
	server *mcp.Server
	keyOf  func(http.Header) string
}

// NewServer returns a server of the tools. If keyOf is set, each call is made with the API
// key that it finds in its request, and never with the client's own.
func NewServer(c *client.Client, version string, keyOf func(http.Header) string) *mcp.Server {
	t := tools{c, mcp.NewServer(&mcp.Implementation{Name: "coppice", Version: version}, &mcp.ServerOptions{Instructions: instructions}), keyOf}
	add(t, "create", t.create, "Start a new Linux computer and return its session id. The default template is Debian with bash, git, "+
		"curl, Python and passwordless sudo. It reaches no network but the hosts in `allow`.")
	add(t, "run", t.run, "Run a shell command in a session, and return its exit code and output. "+
		"Each call is a new shell, so `cd` and variables do not carry over. Use `background` for servers.")
	add(t, "read", t.read, "Read a text file in a session, from a byte offset on.")
	add(t, "write", t.write, "Write a text file in a session, making its directories. A file that is there is replaced.")
	add(t, "snapshot", t.snapshot, "Save a session as it is now, with its files and running processes, to go back to with undo or to fork from.")
	add(t, "undo", t.undo, "Take back the last run or write that changed a session's files; each further call takes back one more. "+
		"That ends its running processes. With `snapshot`, go back to that in place of it, processes and all.")
	add(t, "fork", t.fork, "Copy a session, with its files and running processes, into new ones that go on by themselves. Returns their ids.")
	add(t, "expose_port", t.expose, "Make a session's HTTP server reachable by anybody who has the URL, and return that. The server may listen on localhost.")
	add(t, "delete", t.delete, "Delete a session with its files and snapshots. This cannot be undone. Its forks are not affected.")
	return t.server
}

func add[Input any](t tools, name string, do func(context.Context, Input) (string, error), description string) {
	tool := &mcp.Tool{Name: name, Description: description, Annotations: &mcp.ToolAnnotations{
		ReadOnlyHint: name == "read", DestructiveHint: new(name == "run" || name == "write" || name == "delete"),
	}}
	mcp.AddTool(t.server, tool, func(ctx context.Context, request *mcp.CallToolRequest, input Input) (*mcp.CallToolResult, any, error) {
		if t.keyOf != nil {
			var header http.Header
			if request.Extra != nil {
				header = request.Extra.Header
			}
			ctx = client.WithAPIKey(ctx, t.keyOf(header))
		}
		var loss atomic.Pointer[coppicev1.Loss]
		text, err := do(client.OnLoss(ctx, loss.Store), input)
		result := &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}
		if err != nil {
			result = &mcp.CallToolResult{IsError: true, Content: []mcp.Content{&mcp.TextContent{Text: strings.ReplaceAll(status.Convert(err).Message(), "--disk-only", "disk_only")}}}
		}
		if lost := loss.Load(); lost != nil {
			result.Content = append(result.Content, &mcp.TextContent{Text: "[Before this call, " + lost.GetMessage() + ".]"})
		}
		return result, nil, nil
	})
}
