// Package record reads and writes versioned protobuf records.
package record

import (
	"fmt"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Version is the version of the records that this build writes. A new field
// needs no new version; a change of meaning does.
const Version = 1

// Record is a message with a field named version.
type Record interface {
	proto.Message
	GetVersion() uint32
}

// Marshal sets r's version and encodes it.
func Marshal(r Record) ([]byte, error) {
	message := r.ProtoReflect()
	message.Set(message.Descriptor().Fields().ByName("version"), protoreflect.ValueOfUint32(Version))
	return proto.MarshalOptions{Deterministic: true}.Marshal(r)
}

// Unmarshal decodes a record, and refuses a version that it does not know.
func Unmarshal(data []byte, r Record) error {
	if err := proto.Unmarshal(data, r); err != nil {
		return fmt.Errorf("read a %s record: %w", proto.MessageName(r).Name(), err)
	}
	if r.GetVersion() != Version {
		return fmt.Errorf("a %s record has version %d, and this Coppice reads version %d: if it is higher, upgrade",
			proto.MessageName(r).Name(), r.GetVersion(), Version)
	}
	return nil
}
