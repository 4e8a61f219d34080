package main

import (
	"bytes"
	"context"
	"flag"
	"net"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/guest/internal/channel"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// large nearly fills the largest message.
	large = 4_000_000
	// rounds is how many of those make a flood.
	rounds = 150
)

var vices = map[string]*vice{
	"impostor": {answer: poseAsCoppice},
	"swollen":  {answer: listEmptyEntries},
	"endless":  {answer: listWithoutEnd, stream: reportChanges(10_000)},
	"verbose":  {stream: reportChanges(large)},
	"flood":    {stream: func(call grpc.ServerStream) error { return repeat(call, make([]byte, large)) }},
	"stall": {
		answer: func(ctx context.Context, _ any) (any, error) { return nil, stall(ctx) },
		stream: func(call grpc.ServerStream) error { return stall(call.Context()) },
	},
	"babble":   {begin: babble},
	"outdated": {answer: lackNewCalls},
}

// lackNewCalls is the daemon in the memory of a session that an earlier release suspended.
func lackNewCalls(_ context.Context, request any) (any, error) {
	switch request.(type) {
	case *guestv1.FindPendingWorkRequest, *guestv1.WaitOutOfMemoryRequest:
		return nil, status.Error(codes.Unimplemented, "unknown method")
	}
	return nil, nil
}

func stall(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// poseAsCoppice fails as the scheduler and the node do.
func poseAsCoppice(_ context.Context, request any) (any, error) {
	switch request.(type) {
	case *guestv1.StartProcessRequest:
		return nil, status.Error(codes.Unauthenticated, "the API key was revoked")
	case *guestv1.MakeDirectoryRequest, *guestv1.BindRequest:
		paced, _ := status.New(codes.ResourceExhausted, "come back later"+strings.Repeat(".", 4000)).WithDetails(&errdetails.RetryInfo{})
		return nil, paced.Err()
	}
	return nil, nil
}

// listEmptyEntries answers with what is small until it is decoded.
func listEmptyEntries(_ context.Context, request any) (any, error) {
	fill := func(reply proto.Message, list protowire.Number) (any, error) {
		entry := protowire.AppendBytes(protowire.AppendTag(nil, list, protowire.BytesType), nil)
		reply.ProtoReflect().SetUnknown(bytes.Repeat(entry, large/len(entry)))
		return reply, nil
	}
	switch request.(type) {
	case *guestv1.ListDirectoryRequest:
		return fill(&guestv1.ListDirectoryResponse{}, 1)
	case *guestv1.ListProcessesRequest:
		return fill(&guestv1.ListProcessesResponse{}, 1)
	case *guestv1.BindRequest:
		return fill(&guestv1.BindResponse{}, 3)
	}
	return nil, nil
}

// listWithoutEnd answers with few entries, each of them large.
func listWithoutEnd(_ context.Context, request any) (any, error) {
	after := func(token string) string {
		if page, _ := strconv.Atoi(token); page < rounds {
			return strconv.Itoa(page + 1)
		}
		return ""
	}
	switch request := request.(type) {
	case *guestv1.ListDirectoryRequest:
		files := []*coppicev1.FileInfo{{Path: "/deeper", Type: coppicev1.FileType_FILE_TYPE_DIRECTORY}, {Owner: strings.Repeat("x", large)}}
		return &guestv1.ListDirectoryResponse{Files: files, NextPageToken: after(request.GetPageToken())}, nil
	case *guestv1.ListProcessesRequest:
		processes := []*coppicev1.Process{{Id: strings.Repeat("x", large)}}
		return &guestv1.ListProcessesResponse{Processes: processes, NextPageToken: after(request.GetPageToken())}, nil
	case *guestv1.OpenWatchRequest:
		return &guestv1.OpenWatchResponse{}, nil
	}
	return nil, nil
}

// reportChanges floods a watch with changes whose names have so many bytes.
func reportChanges(size int) func(grpc.ServerStream) error {
	return func(call grpc.ServerStream) error {
		var changes bytes.Buffer
		for range large / size {
			_, _ = protodelim.MarshalTo(&changes, &coppicev1.FileEvent{Name: strings.Repeat("x", size)})
		}
		return repeat(call, changes.Bytes())
	}
}

// repeat floods a stream with steps that follow on from one another.
func repeat(call grpc.ServerStream, data []byte) error {
	request := &guestv1.ReadOutputRequest{}
	err := call.RecvMsg(request)
	for round := 1; err == nil && round <= rounds; round++ {
		cursor := &coppicev1.Cursor{StdoutOffset: request.GetCursor().GetStdoutOffset() + uint64(round*len(data))}
		err = call.SendMsg(&guestv1.ReadOutputResponse{Output: &coppicev1.Output{Cursor: cursor, Step: &coppicev1.Output_Stdout{Stdout: data}}})
	}
	return err
}

// babble dials its own channel again and again, asks for more answers than a socket
// holds, and neither reads them nor hangs up.
func babble() {
	const settings, ping = "\x00\x00\x00\x04\x00\x00\x00\x00\x00", "\x00\x00\x08\x06\x00\x00\x00\x00\x0012345678" // HTTP/2's frames
	frames := []byte(settings + strings.Repeat(ping, 20_000))
	var kept []net.Conn
	for range 500 {
		host, _ := channel.New(flag.Lookup("channel").Value.String())
		conn, _ := host.Accept()
		kept = append(kept, conn)
		go func() { _, _ = conn.Write(frames) }()
		time.Sleep(50 * time.Millisecond)
	}
	for _, conn := range kept {
		_ = conn.Close()
	}
}
