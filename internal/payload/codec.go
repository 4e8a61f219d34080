// Package payload moves the data of files and streams through gRPC in reused buffers. Protobuf
// would allocate for every chunk, and a process that relays a stream would spend much of its time
// collecting garbage and faulting pages in.
package payload

import (
	"fmt"
	"reflect"

	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const (
	// large is the size from which a field is decoded into a pooled buffer.
	large = 16 << 10
	// maxDepth is how many messages deep such a field may be.
	maxDepth = 2
)

// Codec is gRPC's protobuf codec, with buffers from Pool.
type Codec struct{}

// Name implements encoding.CodecV2.
func (Codec) Name() string { return protocodec.Name }

// Marshal implements encoding.CodecV2. The result does not refer to the message.
func (Codec) Marshal(v any) (mem.BufferSlice, error) {
	message, ok := v.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a protobuf message", v)
	}
	size, options := proto.Size(message), proto.MarshalOptions{UseCachedSize: true}
	if mem.IsBelowBufferPoolingThreshold(size) {
		wire, err := options.Marshal(message)
		return mem.BufferSlice{mem.SliceBuffer(wire)}, err
	}
	buffer := Pool.Get(size)
	wire, err := options.MarshalAppend((*buffer)[:0], message)
	if err != nil {
		return nil, err
	}
	*buffer = wire
	return mem.BufferSlice{mem.NewBuffer(buffer, Pool)}, nil
}

// Unmarshal implements encoding.CodecV2.
func (Codec) Unmarshal(data mem.BufferSlice, v any) error {
	buffer := data.MaterializeToBuffer(Pool)
	defer buffer.Free()
	return Unmarshal(buffer.ReadOnlyData(), v)
}

// Unmarshal is proto.Unmarshal, except that large fields of bytes get buffers from Pool. Whoever is
// done with one should Free it.
func Unmarshal(wire []byte, v any) error {
	message, ok := v.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a protobuf message", v)
	}
	proto.Reset(message)
	return merge(wire, message, maxDepth)
}

// merge decodes the large fields itself, and leaves those between them to protobuf.
func merge(wire []byte, message proto.Message, depth int) error {
	merging := proto.UnmarshalOptions{Merge: true}
	for at := 0; depth > 0 && len(wire)-at >= large; {
		number, kind, size := protowire.ConsumeField(wire[at:])
		if size < 0 {
			return protowire.ParseError(size)
		}
		start := at
		if at += size; size < large || kind != protowire.BytesType {
			continue
		}
		fields := message.ProtoReflect()
		field := fields.Descriptor().Fields().ByNumber(number)
		if field == nil || field.Cardinality() == protoreflect.Repeated || field.Kind() != protoreflect.BytesKind && field.Kind() != protoreflect.MessageKind {
			continue
		}
		if err := merging.Unmarshal(wire[:start], message); err != nil {
			return err
		}
		_, _, tagSize := protowire.ConsumeTag(wire[start:])
		value, _ := protowire.ConsumeBytes(wire[start+tagSize:])
		if field.Kind() == protoreflect.BytesKind {
			setBytes(message, field, append((*Pool.Get(len(value)))[:0], value...))
		} else if err := merge(value, fields.Mutable(field).Message().Interface(), depth-1); err != nil {
			return err
		}
		wire, at = wire[at:], 0
	}
	return merging.Unmarshal(wire, message)
}

// setBytes sets a field and keeps data's capacity, which protoreflect drops and Free needs.
func setBytes(message proto.Message, field protoreflect.FieldDescriptor, data []byte) {
	message.ProtoReflect().Set(field, protoreflect.ValueOfBytes(data))
	for _, value := range reflect.ValueOf(message).Elem().Fields() {
		if value.CanSet() && value.Kind() == reflect.Interface && !value.IsNil() {
			value = value.Elem().Elem().Field(0) // A oneof wraps its field.
		}
		if value.CanSet() && value.Type() == reflect.TypeOf(data) && value.Pointer() == reflect.ValueOf(data).Pointer() {
			value.SetBytes(data)
		}
	}
}
