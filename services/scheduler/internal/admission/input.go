package admission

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

// PolicyInput describes one action of a call, both to policies and to approvers.
type PolicyInput struct {
	// Fields is the `input` document that a policy sees.
	Fields map[string]any
	Kind   coppicev1.HeldKind
	// Summary describes the action in one line.
	Summary string
	// Scope describes what an approval for the whole session would allow. Such an approval
	// covers a later action only if ScopeKey, which is not shown, matches too.
	Scope, ScopeKey string
	// AddDetails adds the action's details to an approval request.
	AddDetails func(*approval.Request)
}

// actionOf returns a request's policy action, or "" if policies do not apply to it.
func actionOf(req proto.Message) string {
	switch req := req.(type) {
	case *coppicev1.StartProcessRequest, *coppicev1.RunProcessRequest:
		return policy.Command
	case *coppicev1.WriteFileRequest:
		// Only an upload's first request has a header. The handler refuses a first one without.
		if req.GetHeader() != nil {
			return policy.File
		}
	case *coppicev1.WriteFilesRequest, *coppicev1.MakeDirectoryRequest, *coppicev1.MoveFileRequest, *coppicev1.RemoveFileRequest:
		return policy.File
	}
	if operations[string(proto.MessageName(req).Name())] != "" {
		return policy.Lifecycle
	}
	return ""
}

// operations maps the request of each lifecycle call to the name that policies see.
var operations = map[string]string{
	"CreateSessionRequest": "create", "UpdateSessionRequest": "update", "DeleteSessionRequest": "delete",
	"PauseSessionRequest": "pause", "ResumeSessionRequest": "resume", "SuspendSessionRequest": "suspend", "RestoreSessionRequest": "restore",
	"RollbackSessionRequest": "rollback", "UndoCommandRequest": "undo", "ForkSessionRequest": "fork",
	"CreateSnapshotRequest": "snapshot", "DeleteSnapshotRequest": "delete_snapshot",
	"CreateTemplateRequest": "create_template", "ImportTemplateRequest": "create_template", "CopyTemplateRequest": "create_template",
}

// requestInput describes a request for which actionOf returns an action.
func requestInput(req proto.Message) (PolicyInput, error) {
	switch req := req.(type) {
	case interface{ GetCommand() *coppicev1.Command }:
		return commandInput(req.GetCommand(), "call"), nil
	case *coppicev1.WriteFileRequest:
		return writeInput(req), nil
	case *coppicev1.MakeDirectoryRequest:
		return fileInput("mkdir", req.GetLocation(), "", false), nil
	case *coppicev1.MoveFileRequest:
		return fileInput("move", req.GetLocation(), normalizePath(req.GetDestination()), true), nil
	case *coppicev1.RemoveFileRequest:
		return fileInput("remove", req.GetLocation(), "", req.GetRecursive()), nil
	}
	return lifecycleInput(req)
}

// templateInputs describes the commands that a template runs when it starts.
func templateInputs(defaults *coppicev1.TemplateDefaults) (inputs []PolicyInput) {
	env := map[string]string{}
	maps.Copy(env, defaults.GetEnv())
	maps.Copy(env, defaults.GetBuildEnv())
	for _, args := range [][]string{defaults.GetStartArgs(), defaults.GetReadyArgs()} {
		if len(args) > 0 {
			inputs = append(inputs, commandInput(&coppicev1.Command{Args: args, User: defaults.GetUser(), Cwd: defaults.GetWorkdir(), Env: env}, "template"))
		}
	}
	return inputs
}

func commandInput(c *coppicev1.Command, origin string) PolicyInput {
	line, interactive := shellescape.QuoteCommand(c.GetArgs()), c.GetStdin() || c.GetTerminal() != nil
	return PolicyInput{
		Fields: map[string]any{
			"action": policy.Command, "args": c.GetArgs(), "line": line, "user": c.GetUser(), "cwd": c.GetCwd(), "env": c.GetEnv(),
			"interactive": interactive, "origin": origin,
		},
		Kind: coppicev1.HeldKind_HELD_KIND_COMMAND, Summary: "run " + line, Scope: "the command " + line,
		ScopeKey: fmt.Sprintf("%q %q %q %t", c.GetUser(), c.GetCwd(), c.GetEnv(), interactive),
		AddDetails: func(ask *approval.Request) {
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

// normalizePath returns a path as policies see it: absolute, or beginning with "~".
func normalizePath(name string) string {
	if name = strings.ToValidUTF8(name, "\ufffd"); path.IsAbs(name) {
		return path.Clean(name)
	}
	if name == "~" || strings.HasPrefix(name, "~/") {
		name = "." + name[1:]
	}
	return strings.TrimSuffix("~/"+path.Clean(name), "/.")
}

// escapesHome reports whether a relative path leads out of the home directory. Only the guest
// knows where that directory is, so a policy cannot tell which file such a path means.
func (in PolicyInput) escapesHome() bool {
	return slices.ContainsFunc([]string{"path", "destination"}, func(key string) bool {
		name, _ := in.Fields[key].(string)
		return strings.HasPrefix(name+"/", "~/../")
	})
}

func fileInput(operation string, at *coppicev1.Location, destination string, recursive bool) PolicyInput {
	name := normalizePath(cmp.Or(string(at.GetRawPath()), at.GetPath()))
	input := map[string]any{"action": policy.File, "operation": operation, "path": name, "recursive": recursive, "user": at.GetUser(), "privileged": at.GetPrivileged()}
	summary := operation + " " + shellescape.Quote(name)
	if destination != "" {
		input["destination"], summary = destination, summary+" to "+shellescape.Quote(destination)
	} else if recursive {
		summary += " and all under it"
	}
	return PolicyInput{
		Fields: input, Kind: coppicev1.HeldKind_HELD_KIND_FILE, Summary: summary, Scope: "calls that " + summary,
		ScopeKey: fmt.Sprintf("%q %q %t", at.GetRawPath(), at.GetUser(), at.GetPrivileged()),
		AddDetails: func(ask *approval.Request) {
			ask.AddDetail("path", name)
			ask.AddDetail("destination", destination)
			ask.AddDetail("user", at.GetUser())
			if at.GetPrivileged() {
				ask.AddDetail("rights", "root's")
			}
		},
	}
}

func writeInput(req *coppicev1.WriteFileRequest) PolicyInput {
	header := req.GetHeader()
	in := fileInput("write", header.GetLocation(), "", header.GetArchive())
	addFileDetails := in.AddDetails
	in.AddDetails = func(ask *approval.Request) {
		addFileDetails(ask)
		if header.Mode != nil {
			ask.AddDetail("mode", fmt.Sprintf("%04o", header.GetMode()))
		}
		size := fmt.Sprintf("%d bytes", req.GetOffset()+uint64(len(req.GetData())))
		if !req.GetLast() {
			size += ", and more that has not been sent yet"
		}
		ask.AddDetail("size", size)
	}
	return in
}

func lifecycleInput(req proto.Message) (PolicyInput, error) {
	operation := operations[string(proto.MessageName(req).Name())]
	if layers, ok := req.(*coppicev1.ImportTemplateRequest); ok {
		req = &coppicev1.ImportTemplateRequest{Spec: layers.GetSpec()}
	}
	var fields map[string]any
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(req)
	if err = cmp.Or(err, json.Unmarshal(text, &fields)); err != nil {
		return PolicyInput{}, status.Errorf(codes.InvalidArgument, "the request cannot be shown to a policy: %.300v", err)
	}
	delete(fields, "request_id")
	delete(fields, "session")
	words := strings.ReplaceAll(operation, "_", " a ")
	if words == operation {
		words += " the session"
	}
	return PolicyInput{
		Fields: map[string]any{"action": policy.Lifecycle, "operation": operation, "request": fields},
		Kind:   coppicev1.HeldKind_HELD_KIND_LIFECYCLE, Summary: words, Scope: "calls that " + words + ", with any settings",
		AddDetails: func(ask *approval.Request) {
			if text, _ := json.MarshalIndent(withoutValues(fields), "", "  "); len(fields) > 0 {
				ask.AddDetail("settings", string(text))
			}
		},
	}, nil
}

// withoutValues removes the values of variables, annotations and headers, which may be secret.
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

// fingerprint encodes a request without the fields that may differ in a retry: its id, how it
// names its session, and a new session's deadlines, which clients compute from the current time.
func fingerprint(req proto.Message) string {
	req = proto.Clone(req)
	message := req.ProtoReflect()
	ignored := []protoreflect.Name{"request_id", "session", "epoch"}
	switch req := req.(type) {
	case *coppicev1.WriteFileRequest:
		message = req.GetHeader().ProtoReflect()
	case *coppicev1.CreateSessionRequest, *coppicev1.ForkSessionRequest:
		ignored = append(ignored, "suspend_time", "delete_time")
	}
	for _, name := range ignored {
		if field := message.Descriptor().Fields().ByName(name); field != nil {
			message.Clear(field)
		}
	}
	data, _ := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	return string(data)
}
