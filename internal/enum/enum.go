// Package enum formats the API's enum values as users and policies see them.
package enum

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// Name returns a value's name in lower case, without the enum's prefix. For an unknown value, such
// as one from a newer peer, it returns the number.
func Name(value protoreflect.Enum) string { return NameOf(value.Descriptor(), value.Number()) }

// NameOf is like Name for a value obtained by reflection.
func NameOf(enum protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	value := enum.Values().ByNumber(number)
	if value == nil {
		return fmt.Sprint(number)
	}
	prefix := strings.TrimSuffix(string(enum.Values().ByNumber(0).Name()), "UNSPECIFIED")
	return strings.ToLower(strings.TrimPrefix(string(value.Name()), prefix))
}
