package api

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

// targetFields are the only fields of a request whose values enter the audit log, so a new
// field is left out until somebody has judged it.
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

// describe adds what a request names.
func (t *target) describe(message protoreflect.Message, depth int, commandLines bool) {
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
					t.describeCommand(inner, commandLines)
				case *durationpb.Duration:
					t.add(name, inner.AsDuration().String())
				default:
					if depth < maxTargetDepth {
						t.describe(element.Message(), depth+1, commandLines)
					}
				}
			}
		case name == "source":
			t.add("sha256", fmt.Sprintf("%x", sha256.Sum256([]byte(value.String()))))
		case name == "url", name == "address", name == "endpoint": // A path is often a secret.
			if parsed, err := url.Parse(value.String()); err == nil {
				t.add("host", parsed.Host)
			}
		case slices.Contains(targetFields, name):
			t.add(name, valueText(field, value))
		}
	}
}

// isMaskedOut reports whether a field is a setting that an update carries and does not change.
func isMaskedOut(message protoreflect.Message, field protoreflect.FieldDescriptor) bool {
	update, ok := message.Interface().(*coppicev1.UpdateSessionRequest)
	return ok && field.Message() != nil && field.Name() != "update_mask" &&
		!slices.ContainsFunc(update.GetUpdateMask().GetPaths(), func(path string) bool { return strings.HasPrefix(path, string(field.Name())) })
}

// describeCommand leaves the arguments out unless asked, since that is where people put
// passwords and whole files.
func (t *target) describeCommand(command *coppicev1.Command, whole bool) {
	if command.GetUser() != "" {
		t.add("user", command.GetUser())
	}
	if args := command.GetArgs(); whole {
		t.add("command", shellescape.QuoteCommand(args))
	} else if len(args) > 0 {
		t.add("program", program(args[0]))
		t.add("arguments", strconv.Itoa(len(args)-1))
	}
}

// program cuts a first argument that is a whole line, or an assignment, by mistake.
func program(first string) string {
	if end := strings.IndexFunc(first, func(r rune) bool { return r == '=' || unicode.IsSpace(r) }); end >= 0 {
		return first[:end] + "…"
	}
	return first
}

// describeMade adds the ids of what a response holds, but for one that the record has.
func (t *target) describeMade(response protoreflect.Message, known string) {
	type identified interface{ GetId() string }
	response.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		if field.Message() == nil {
			return true
		}
		var made []string
		for _, element := range elements(field, value) {
			if thing, ok := element.Message().Interface().(identified); ok && thing.GetId() != known && thing.GetId() != "" {
				made = append(made, thing.GetId())
			}
		}
		if len(made) > 0 {
			t.add(field.Name(), strings.Join(made, ","))
		}
		return true
	})
}

func elements(field protoreflect.FieldDescriptor, value protoreflect.Value) (list []protoreflect.Value) {
	const most = 32
	switch {
	case field.IsMap():
	case field.IsList():
		for i := range min(value.List().Len(), most) {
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
