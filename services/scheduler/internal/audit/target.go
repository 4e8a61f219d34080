package audit

import (
	"crypto/sha256"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"al.essio.dev/pkg/shellescape"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/enum"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// targetFields is the allowlist of request fields whose values are recorded. A new field stays
// out of the log until someone has checked that it holds no secret.
var targetFields = []protoreflect.Name{
	"name", "id", "key_id", "organisation", "project", "user", "role", "node", "template", "snapshot", "process_id",
	"path", "destination", "recursive", "port", "signal", "count", "force", "for_session", "paths", "policy", "allow", "host", "secrets", "arn",
	"public_ports", "all_ports_public",
}

const maxTargetDepth = 3

// target is what a call acts on, as NAME=VALUE words.
type target []string

func (t *target) add(name protoreflect.Name, value string) {
	if value == "" || strings.ContainsFunc(value, func(r rune) bool { return r == '"' || unicode.IsSpace(r) || !unicode.IsPrint(r) }) {
		value = strconv.Quote(value)
	}
	*t = append(*t, string(name)+"="+value)
}

// addRequest adds the fields of a request that are safe to record.
func (t *target) addRequest(message protoreflect.Message, depth int, commandLines bool) {
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		if !message.Has(field) || field.IsMap() || field.Options().(*descriptorpb.FieldOptions).GetDebugRedact() || isMaskedOut(message, field) {
			continue
		}
		switch name, value := field.Name(), message.Get(field); {
		case field.Message() != nil:
			for _, element := range elements(field, value) {
				switch inner := element.Message().Interface().(type) {
				case *coppicev1.Command:
					t.addCommand(inner, commandLines)
				case *durationpb.Duration:
					t.add(name, inner.AsDuration().String())
				default:
					if depth < maxTargetDepth {
						t.addRequest(element.Message(), depth+1, commandLines)
					}
				}
			}
		case name == "source":
			t.add("sha256", fmt.Sprintf("%x", sha256.Sum256([]byte(value.String()))))
		case name == "url", name == "address", name == "endpoint": // A URL's path often holds a secret.
			if parsed, err := url.Parse(value.String()); err == nil {
				t.add("host", parsed.Host)
			}
		case slices.Contains(targetFields, name):
			t.add(name, valueText(field, value))
		}
	}
}

// isMaskedOut reports whether a field is a setting that is not in an update's field mask.
func isMaskedOut(message protoreflect.Message, field protoreflect.FieldDescriptor) bool {
	update, ok := message.Interface().(*coppicev1.UpdateSessionRequest)
	return ok && field.Message() != nil && field.Name() != "update_mask" &&
		!slices.ContainsFunc(update.GetUpdateMask().GetPaths(), func(path string) bool { return strings.HasPrefix(path, string(field.Name())) })
}

// addCommand omits the arguments unless commandLines is set, because they often hold
// passwords or whole files.
func (t *target) addCommand(command *coppicev1.Command, commandLines bool) {
	if command.GetUser() != "" {
		t.add("user", command.GetUser())
	}
	if args := command.GetArgs(); commandLines {
		t.add("command", shellescape.QuoteCommand(args))
	} else if len(args) > 0 {
		t.add("program", programName(args[0]))
		t.add("arguments", strconv.Itoa(len(args)-1))
	}
}

// programName truncates a first argument that, by mistake, is a whole command line or a
// variable assignment.
func programName(first string) string {
	if end := strings.IndexFunc(first, func(r rune) bool { return r == '=' || unicode.IsSpace(r) }); end >= 0 {
		return first[:end] + "…"
	}
	return first
}

// addResponseIDs adds the ids of the resources in a response, except the record's own session.
func (t *target) addResponseIDs(response protoreflect.Message, sessionID string) {
	type identified interface{ GetId() string }
	response.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		if field.Message() == nil {
			return true
		}
		var found []string
		for _, element := range elements(field, value) {
			if resource, ok := element.Message().Interface().(identified); ok && resource.GetId() != sessionID && resource.GetId() != "" {
				found = append(found, resource.GetId())
			}
		}
		if len(found) > 0 {
			t.add(field.Name(), strings.Join(found, ","))
		}
		return true
	})
}

func elements(field protoreflect.FieldDescriptor, value protoreflect.Value) (list []protoreflect.Value) {
	const limit = 32
	switch {
	case field.IsMap():
	case field.IsList():
		for i := range min(value.List().Len(), limit) {
			list = append(list, value.List().Get(i))
		}
	default:
		list = append(list, value)
	}
	return list
}

func valueText(field protoreflect.FieldDescriptor, value protoreflect.Value) string {
	var words []string
	for _, element := range elements(field, value) {
		switch v := element.Interface().(type) {
		case []byte:
			words = append(words, string(v))
		case protoreflect.EnumNumber:
			words = append(words, enum.NameOf(field.Enum(), v))
		default:
			words = append(words, element.String())
		}
	}
	return strings.Join(words, ",")
}
