package output

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// PrintJSON prints one value, indented.
func PrintJSON(value any) error { return printIndented(value, "  ") }

// PrintJSONLine prints one message of a stream, on one line.
func PrintJSONLine(message proto.Message) error {
	return printIndented(JSONValue(message.ProtoReflect()), "")
}

func printIndented(value any, indent string) error {
	var text, safe bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON leaves DEL and the C1 control characters unescaped, and terminals act on them.
	for _, r := range text.String() {
		if r != '\n' && unicode.IsControl(r) {
			fmt.Fprintf(&safe, `\u%04x`, r)
		} else {
			safe.WriteRune(r)
		}
	}
	_, err := safe.WriteTo(os.Stdout)
	return err
}

// JSONValue converts a message for --json. Unlike protojson's form, it suits scripts: every
// field is present, 64-bit numbers are numbers, and enums are short words.
func JSONValue(message protoreflect.Message) any {
	switch known := message.Interface().(type) {
	case *timestamppb.Timestamp:
		return known.AsTime().Format("2006-01-02T15:04:05.000000Z")
	case *durationpb.Duration:
		return known.AsDuration().Seconds()
	}
	object := map[string]any{}
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		object[string(field.Name())] = jsonField(field, message.Get(field))
	}
	return object
}

func jsonField(field protoreflect.FieldDescriptor, value protoreflect.Value) any {
	switch v := value.Interface().(type) {
	case protoreflect.Map:
		object := map[string]any{}
		for key, item := range v.Range {
			object[key.String()] = jsonField(field.MapValue(), item)
		}
		return object
	case protoreflect.List:
		list := make([]any, v.Len())
		for i := range list {
			list[i] = jsonField(field, v.Get(i))
		}
		return list
	case protoreflect.Message:
		if !v.IsValid() {
			return nil
		}
		return JSONValue(v)
	case protoreflect.EnumNumber:
		return enumWord(field.Enum(), v)
	default:
		return v
	}
}
