package guestproxy

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/reason"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// lossHeader is the response metadata that tells a caller what its session has lost.
const lossHeader = "coppice-loss-bin"

// AttachLoss adds a loss to the metadata of an incoming call's response.
func AttachLoss(ctx context.Context, loss *coppicev1.Loss) {
	data, _ := proto.Marshal(loss) // It was decoded from a record, so it encodes.
	if pairs := metadata.Pairs(lossHeader, string(data)); grpc.SetHeader(ctx, pairs) != nil {
		// The headers have been sent already, as they are when a call waits for approval.
		_ = grpc.SetTrailer(ctx, pairs)
	}
}

// reportLoss reports a loss to the first command or file call after it. If files were lost,
// that call fails, so that no program continues as if it still had them.
func (g *guest) reportLoss(ctx context.Context, session *store.Session) error {
	loss, reported := session.GetUnreportedLoss(), session.Record.GetReportedLoss()
	if loss == nil && reported == nil || g.lossReported || !g.isActiveUserCall() {
		return nil
	}
	switch {
	case loss == nil && g.requestID != "" && g.requestID == reported.GetRequestId():
		// This is a retry, so the response that carried the loss may not have arrived.
		loss = reported.GetLoss()
	case loss != nil && !isReadOnly(g.caller, session):
		var err error
		if loss, err = g.Sessions.TakeLoss(ctx, session, g.requestID); err != nil {
			return err
		}
		if loss != nil && session.Record.GetCheckpoint() == nil && len(session.Record.GetTemplate().GetReadyArgs()) > 0 {
			// Recovery has rebooted the session, and the caller expects the template's server to
			// be up. A failed check is ignored, so that the caller can still reach the files.
			_ = g.AwaitReady(ctx, g.caller, session)
		}
		if loss.GetFilesLost() {
			return filesLostError(loss)
		}
	}
	if loss != nil {
		g.lossReported = true
		AttachLoss(ctx, loss)
	}
	return nil
}

func filesLostError(loss *coppicev1.Loss) error {
	return reason.FilesLost.WithDetails(codes.DataLoss, "work was lost: "+loss.GetMessage()+". Only this call fails for that: repeat it to go on", nil, loss)
}
