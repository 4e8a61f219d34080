// Package deed says what a call of the API would do: to policies as their input, and
// to the people whom they ask.
package deed

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Deed is one thing that a call would do.
type Deed struct {
	// Input is its part of a policy's input.
	Input map[string]any
	Kind  coppicev1.HeldKind
	// Summary says what it is, and Scope what an approval for the session would allow.
	Summary, Scope string
	// Exact is what else must be the same for such an approval to hold.
	Exact string
	// Show adds its details to a question.
	Show func(*approval.Request)
}

// Action returns the kind of thing that a request does, if policies judge it.
func Action(req proto.Message) string {
	switch req.(type) {
	case *coppicev1.StartProcessRequest, *coppicev1.RunProcessRequest:
		return policy.Command
	case *coppicev1.WriteFileRequest, *coppicev1.MakeDirectoryRequest, *coppicev1.MoveFileRequest, *coppicev1.RemoveFileRequest:
		return policy.File
	}
	if operations[string(proto.MessageName(req).Name())] != "" {
		return policy.Lifecycle
	}
	return ""
}

// operations names the lifecycle calls, by their requests.
var operations = map[string]string{
	"CreateSessionRequest": "create", "UpdateSessionRequest": "update", "DeleteSessionRequest": "delete",
	"PauseSessionRequest": "pause", "ResumeSessionRequest": "resume", "SuspendSessionRequest": "suspend", "RestoreSessionRequest": "restore",
	"RollbackSessionRequest": "rollback", "UndoCommandRequest": "undo", "ForkSessionRequest": "fork",
	"CreateSnapshotRequest": "snapshot", "DeleteSnapshotRequest": "delete_snapshot",
	"CreateTemplateRequest": "create_template", "ImportTemplateRequest": "create_template",
}

// Of describes a request that has an Action.
func Of(req proto.Message) (Deed, error) {
	switch req := req.(type) {
	case interface{ GetCommand() *coppicev1.Command }:
		return command(req.GetCommand(), "call"), nil
	case *coppicev1.WriteFileRequest:
		return write(req), nil
	case *coppicev1.MakeDirectoryRequest:
		return file("mkdir", req.GetLocation(), "", false), nil
	case *coppicev1.MoveFileRequest:
		return file("move", req.GetLocation(), clean(req.GetDestination()), true), nil
	case *coppicev1.RemoveFileRequest:
		return file("remove", req.GetLocation(), "", req.GetRecursive()), nil
	}
	return lifecycle(req)
}

// OfTemplate describes the commands that a template runs when it starts.
func OfTemplate(defaults *coppicev1.TemplateDefaults) (deeds []Deed) {
	env := map[string]string{}
	maps.Copy(env, defaults.GetEnv())
	maps.Copy(env, defaults.GetBuildEnv())
	for _, args := range [][]string{defaults.GetStartArgs(), defaults.GetReadyArgs()} {
		if len(args) > 0 {
			deeds = append(deeds, command(&coppicev1.Command{Args: args, User: defaults.GetUser(), Cwd: defaults.GetWorkdir(), Env: env}, "template"))
		}
	}
	return deeds
}

func command(c *coppicev1.Command, origin string) Deed {
	line, interactive := shellescape.QuoteCommand(c.GetArgs()), c.GetStdin() || c.GetTerminal() != nil
	return Deed{
		Input: map[string]any{
			"action": policy.Command, "args": c.GetArgs(), "line": line, "user": c.GetUser(), "cwd": c.GetCwd(), "env": c.GetEnv(),
			"interactive": interactive, "origin": origin,
		},
		Kind: coppicev1.HeldKind_HELD_KIND_COMMAND, Summary: "run " + line, Scope: "the command " + line,
		Exact: fmt.Sprintf("%q %q %q %t", c.GetUser(), c.GetCwd(), c.GetEnv(), interactive),
		Show: func(ask *approval.Request) {
			ask.AddDetail(map[string]string{"call": "command", "template": "template's command"}[origin], line)
			ask.AddDetail("user", c.GetUser())
			ask.AddDetail("directory", c.GetCwd())
			ask.AddDetail("variables", strings.Join(slices.Sorted(maps.Keys(c.GetEnv())), ", "))
			if interactive {
				ask.AddDetail("input", "open: whatever is sent to it later is not asked about")
			}
		},
	}
}

// clean writes a path as policies see it: absolute, or beginning with "~".
func clean(name string) string {
	if name = strings.ToValidUTF8(name, "\ufffd"); path.IsAbs(name) {
		return path.Clean(name)
	}
	if name == "~" || strings.HasPrefix(name, "~/") {
		name = "." + name[1:]
	}
	return strings.TrimSuffix("~/"+path.Clean(name), "/.")
}

// Unplaced reports whether a deed has a path that leads out of a home that only the guest knows.
func (d Deed) Unplaced() bool {
	return slices.ContainsFunc([]string{"path", "destination"}, func(key string) bool {
		name, _ := d.Input[key].(string)
		return strings.HasPrefix(name+"/", "~/../")
	})
}

func file(operation string, at *coppicev1.Location, destination string, recursive bool) Deed {
	name := clean(cmp.Or(string(at.GetRawPath()), at.GetPath()))
	input := map[string]any{"action": policy.File, "operation": operation, "path": name, "recursive": recursive, "user": at.GetUser(), "privileged": at.GetPrivileged()}
	summary := operation + " " + shellescape.Quote(name)
	if destination != "" {
		input["destination"], summary = destination, summary+" to "+shellescape.Quote(destination)
	} else if recursive {
		summary += " and all under it"
	}
	return Deed{
		Input: input, Kind: coppicev1.HeldKind_HELD_KIND_FILE, Summary: summary, Scope: "calls that " + summary,
		Exact: fmt.Sprintf("%q %q %t", at.GetRawPath(), at.GetUser(), at.GetPrivileged()),
		Show: func(ask *approval.Request) {
			ask.AddDetail("path", name)
			ask.AddDetail("destination", destination)
			ask.AddDetail("user", at.GetUser())
			if at.GetPrivileged() {
				ask.AddDetail("rights", "root's")
			}
		},
	}
}

func write(req *coppicev1.WriteFileRequest) Deed {
	header := req.GetHeader()
	d := file("write", header.GetLocation(), "", header.GetArchive())
	show := d.Show
	d.Show = func(ask *approval.Request) {
		if show(ask); header.Mode != nil {
			ask.AddDetail("mode", fmt.Sprintf("%04o", header.GetMode()))
		}
		size := fmt.Sprintf("%d bytes", req.GetOffset()+uint64(len(req.GetData())))
		if !req.GetLast() {
			size += ", and more that has not been sent yet"
		}
		ask.AddDetail("size", size)
	}
	return d
}

func lifecycle(req proto.Message) (Deed, error) {
	operation := operations[string(proto.MessageName(req).Name())]
	if layers, ok := req.(*coppicev1.ImportTemplateRequest); ok {
		req = &coppicev1.ImportTemplateRequest{Spec: layers.GetSpec()}
	}
	var fields map[string]any
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(req)
	if err = cmp.Or(err, json.Unmarshal(text, &fields)); err != nil {
		return Deed{}, status.Errorf(codes.InvalidArgument, "the request cannot be shown to a policy: %.300v", err)
	}
	delete(fields, "request_id")
	delete(fields, "session")
	words := strings.ReplaceAll(operation, "_", " a ")
	if words == operation {
		words += " the session"
	}
	return Deed{
		Input: map[string]any{"action": policy.Lifecycle, "operation": operation, "request": fields},
		Kind:  coppicev1.HeldKind_HELD_KIND_LIFECYCLE, Summary: words, Scope: "calls that " + words + ", with any settings",
		Show: func(ask *approval.Request) {
			if text, _ := json.MarshalIndent(withoutValues(fields), "", "  "); len(fields) > 0 {
				ask.AddDetail("settings", string(text))
			}
		},
	}, nil
}

// withoutValues leaves only the names of variables, annotations and headers.
func withoutValues(value any) any {
	switch value := value.(type) {
	case []any:
		shown := make([]any, len(value))
		for i, item := range value {
			shown[i] = withoutValues(item)
		}
		return shown
	case map[string]any:
		shown := map[string]any{}
		for key, item := range value {
			if named, ok := item.(map[string]any); ok && (key == "env" || key == "build_env" || key == "annotations") {
				shown[key] = slices.Sorted(maps.Keys(named))
			} else if _, parts := item.([]any); key != "value" || !parts {
				shown[key] = withoutValues(item)
			}
		}
		return shown
	}
	return value
}

// Identity is a request less what differs in a retry: its id, how it names its session,
// and the deadlines of new sessions, which clients count from now.
func Identity(req proto.Message) string {
	req = proto.Clone(req)
	message := req.ProtoReflect()
	changing := []protoreflect.Name{"request_id", "session", "epoch"}
	switch req := req.(type) {
	case *coppicev1.WriteFileRequest:
		message = req.GetHeader().ProtoReflect()
	case *coppicev1.CreateSessionRequest, *coppicev1.ForkSessionRequest:
		changing = append(changing, "suspend_time", "delete_time")
	}
	for _, name := range changing {
		if field := message.Descriptor().Fields().ByName(name); field != nil {
			message.Clear(field)
		}
	}
	data, _ := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	return string(data)
}
