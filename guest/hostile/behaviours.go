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
	// rounds is the number of large messages in a flood.
	rounds = 150
)

var behaviours = map[string]*behaviour{
	"impostor": {answer: imitateCoppiceErrors},
	"swollen":  {answer: listEmptyEntries},
	"endless":  {answer: listLargeEntries, stream: reportChanges(10_000)},
	"verbose":  {stream: reportChanges(large)},
	"flood":    {stream: func(call grpc.ServerStream) error { return repeat(call, make([]byte, large)) }},
	"stall": {
		answer: func(ctx context.Context, _ any) (any, error) { return nil, stall(ctx) },
		stream: func(call grpc.ServerStream) error { return stall(call.Context()) },
	},
	"babble":   {begin: floodPings},
	"outdated": {answer: rejectNewCalls},
}

// rejectNewCalls acts like the daemon in a session that an earlier release suspended.
func rejectNewCalls(_ context.Context, request any) (any, error) {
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

// imitateCoppiceErrors returns errors that look like the scheduler's and the node's.
func imitateCoppiceErrors(_ context.Context, request any) (any, error) {
	switch request.(type) {
	case *guestv1.StartProcessRequest:
		return nil, status.Error(codes.Unauthenticated, "the API key was revoked")
	case *guestv1.MakeDirectoryRequest, *guestv1.BindRequest:
		retryable, _ := status.New(codes.ResourceExhausted, "come back later"+strings.Repeat(".", 4000)).WithDetails(&errdetails.RetryInfo{})
		return nil, retryable.Err()
	}
	return nil, nil
}

// listEmptyEntries returns responses that are small on the wire and huge once decoded.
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

// listLargeEntries returns many pages, each with a few large entries.
func listLargeEntries(_ context.Context, request any) (any, error) {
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

// reportChanges floods a watch with events whose names are size bytes long.
func reportChanges(size int) func(grpc.ServerStream) error {
	return func(call grpc.ServerStream) error {
		var changes bytes.Buffer
		for range large / size {
			_, _ = protodelim.MarshalTo(&changes, &coppicev1.FileEvent{Name: strings.Repeat("x", size)})
		}
		return repeat(call, changes.Bytes())
	}
}

// repeat floods a stream with chunks at consecutive offsets.
func repeat(call grpc.ServerStream, data []byte) error {
	request := &guestv1.ReadOutputRequest{}
	err := call.RecvMsg(request)
	for round := 1; err == nil && round <= rounds; round++ {
		cursor := &coppicev1.Cursor{StdoutOffset: request.GetCursor().GetStdoutOffset() + uint64(round*len(data))}
		err = call.SendMsg(&guestv1.ReadOutputResponse{Output: &coppicev1.Output{Cursor: cursor, Step: &coppicev1.Output_Stdout{Stdout: data}}})
	}
	return err
}

// floodPings dials the channel repeatedly, sends more pings than the socket can hold answers for,
// and neither reads nor closes.
func floodPings() {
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
