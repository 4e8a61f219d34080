package api

import (
	"cmp"
	"context"
	"strings"
	"sync/atomic"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// lossHeader is where a response carries what its session has lost.
const lossHeader = "coppice-loss-bin"

func belongsTo(method string, services ...grpc.ServiceDesc) bool {
	for _, service := range services {
		if strings.HasPrefix(method, "/"+service.ServiceName+"/") {
			return true
		}
	}
	return false
}

// attachLoss adds a loss to the response's metadata.
func attachLoss(ctx context.Context, loss *coppicev1.Loss) {
	data, _ := proto.Marshal(loss) // It was decoded from a record, so it encodes.
	if pairs := metadata.Pairs(lossHeader, string(data)); grpc.SetHeader(ctx, pairs) != nil {
		// The header has left already, as it does when a call waits for approval.
		_ = grpc.SetTrailer(ctx, pairs)
	}
}

// showLossUnary shows an unreported loss to the calls that manage a session. They leave it
// for the next command or file call, whose caller may be another.
func showLossUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if !belongsTo(info.FullMethod, coppicev1.SessionService_ServiceDesc, coppicev1.SnapshotService_ServiceDesc) {
		return handler(ctx, req)
	}
	named, _ := req.(interface{ GetSession() string })
	var loss atomic.Pointer[coppicev1.Loss]
	response, err := handler(store.Observe(ctx, func(session *store.Session) {
		if named != nil && session.GetUnreportedLoss() != nil && (named.GetSession() == session.GetId() || named.GetSession() == session.GetName()) {
			loss.Store(session.GetUnreportedLoss())
		}
	}), req)
	if err == nil && loss.Load() != nil {
		attachLoss(ctx, loss.Load())
	}
	return response, err
}

// reportLoss tells the first command or file call after a loss of it. If files went back,
// that call fails, so that no program goes on as if it still had them.
func (g *guest) reportLoss(ctx context.Context, session *store.Session) error {
	loss, earlier := session.GetUnreportedLoss(), session.Record.GetReportedLoss()
	if loss == nil && earlier == nil {
		return nil
	}
	if g.toldOfLoss || !g.isCallersWork(ctx) {
		return nil
	}
	var requestID string
	if call, ok := ctx.Value(auditedCallKey{}).(*auditedCall); ok {
		requestID = call.requestID
	}
	switch {
	case loss == nil && requestID != "" && requestID == earlier.GetRequestId():
		// The first answer to this request may not have arrived.
		loss = earlier.GetLoss()
	case loss != nil && !onlyReads(ctx, session):
		var err error
		if loss, err = g.Sessions.TakeLoss(ctx, session, requestID); err != nil {
			return err
		}
		if loss != nil && session.Record.GetCheckpoint() == nil && len(session.Record.GetTemplate().GetReadyArgs()) > 0 {
			// The session has booted unasked, and its caller counts on the template's server.
			// A check that fails must not keep the files out of reach.
			_ = g.awaitReady(ctx, session)
		}
		if loss.GetFilesLost() {
			return filesLost(loss)
		}
	}
	if g.toldOfLoss = loss != nil; g.toldOfLoss {
		attachLoss(ctx, loss)
	}
	return nil
}

func filesLost(loss *coppicev1.Loss) error {
	s, err := status.New(codes.DataLoss, "work was lost: "+loss.GetMessage()+". Only this call fails for that: repeat it to go on").
		WithDetails(&errdetails.ErrorInfo{Reason: "FILES_LOST", Domain: "coppice"}, loss)
	return cmp.Or(err, s.Err())
}
