package console

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
)

const (
	publicAPI  protoreflect.FullName = "coppice.v1"
	maxRequest                       = 256 << 10
)

// call forwards a unary or server-streaming call to the public API. Each response is one line of
// JSON.
func (s server) call(w http.ResponseWriter, r *http.Request) error {
	method, err := findMethod(r.PathValue("service"), r.PathValue("method"))
	if err != nil {
		return err
	}
	request := dynamicpb.NewMessage(method.Input())
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
	if err == nil {
		err = protojson.Unmarshal(body, request)
	}
	if err != nil {
		return status.Errorf(codes.InvalidArgument, "the request must be a %s in up to %d KiB of JSON: %v", method.Input().Name(), maxRequest>>10, err)
	}
	name, response := fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name()), dynamicpb.NewMessage(method.Output())
	w.Header().Set("Content-Type", "application/json")
	if !method.IsStreamingServer() {
		if err := s.api.Conn().Invoke(r.Context(), name, request, response); err != nil {
			return err
		}
		return writeResult(w, response)
	}

	stream, err := s.api.Conn().NewStream(r.Context(), &grpc.StreamDesc{ServerStreams: true}, name)
	if err != nil {
		return err
	}
	// If sending fails, RecvMsg returns the reason.
	_ = stream.SendMsg(request)
	for begun := false; ; begun = true {
		if err = stream.RecvMsg(response); err == nil {
			err = writeResult(w, response)
		}
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil && begun:
			_ = json.NewEncoder(w).Encode(failureOf(err))
			return nil
		case err != nil:
			return err
		}
		_ = http.NewResponseController(w).Flush()
	}
}

func findMethod(service, name string) (protoreflect.MethodDescriptor, error) {
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(publicAPI.Append(protoreflect.Name(service)).Append(protoreflect.Name(name)))
	method, ok := found.(protoreflect.MethodDescriptor)
	if !ok || method.ParentFile().Package() != publicAPI || method.IsStreamingClient() {
		return nil, status.Errorf(codes.Unimplemented, "the console cannot call %q", service+"/"+name)
	}
	return method, nil
}

func writeResult(w io.Writer, response proto.Message) error {
	text, err := protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(response)
	if err == nil {
		_, err = fmt.Fprintf(w, "{\"result\":%s}\n", text)
	}
	return err
}
