package admission

import (
	"context"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// evaluateBatch asks the policies about each file, as they would be asked about its own upload.
// It cuts the request short before a file that needs approval, so that an approver is never asked
// about a thousand at once. If a file is denied, it leaves only that one, for the audit log.
func (r *review) evaluateBatch(ctx context.Context, policies policy.Evaluator, session *coppicev1.Session, batch *coppicev1.WriteFilesRequest) error {
	if !policies.HasRuleFor(policy.File) {
		return nil
	}
	for i, file := range batch.GetFiles() {
		at := &coppicev1.Location{Path: file.GetPath(), User: batch.GetUser(), Privileged: batch.GetPrivileged()}
		switch decision := r.decide(ctx, policies, session, fileInput("write", at, "", false)); {
		case policy.Denies(decision):
			batch.Files, r.result.Files = []*coppicev1.FileContent{file}, []*coppicev1.Decision{decision}
			return r.deny(decision)
		case policy.Asks(decision):
			batch.Files = batch.GetFiles()[:i]
			return nil
		default:
			r.result.Files = append(r.result.Files, decision)
			countDecision(r.action, decision)
		}
	}
	return nil
}
