package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// printJSON prints one value, on one line if indent is empty.
func printJSON(value any, indent string) error {
	var text, safe bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON lets DEL and the C1 controls stand, and terminals obey them.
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

// plain turns a message into what scripts expect, which protojson's form is not:
// every field is there, numbers are numbers, and enums are short words.
func plain(message protoreflect.Message) any {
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
		object[string(field.Name())] = plainField(field, message.Get(field))
	}
	return object
}

func plainField(field protoreflect.FieldDescriptor, value protoreflect.Value) any {
	switch v := value.Interface().(type) {
	case protoreflect.Map:
		object := map[string]any{}
		for key, item := range v.Range {
			object[key.String()] = plainField(field.MapValue(), item)
		}
		return object
	case protoreflect.List:
		list := make([]any, v.Len())
		for i := range list {
			list[i] = plainField(field, v.Get(i))
		}
		return list
	case protoreflect.Message:
		if !v.IsValid() {
			return nil
		}
		return plain(v)
	case protoreflect.EnumNumber:
		return enumWord(field.Enum(), v)
	default:
		return v
	}
}
