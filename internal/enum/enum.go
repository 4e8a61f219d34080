// Package enum words the values of the API's enums as people and policies see them.
package enum

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// Word is a value's name in lower case, without its enum's prefix. One that is not known,
// as from a newer peer, is its number.
func Word(value protoreflect.Enum) string { return WordOf(value.Descriptor(), value.Number()) }

// WordOf is Word for a value that was found by reflection.
func WordOf(enum protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	value := enum.Values().ByNumber(number)
	if value == nil {
		return fmt.Sprint(number)
	}
	prefix := strings.TrimSuffix(string(enum.Values().ByNumber(0).Name()), "UNSPECIFIED")
	return strings.ToLower(strings.TrimPrefix(string(value.Name()), prefix))
}
