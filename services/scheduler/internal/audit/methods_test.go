package audit

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
)

func TestANewMethodIsRecordedUnlessItReads(t *testing.T) {
	call := v1.AuditAction_AUDIT_ACTION_CALL
	assert.Equal(t, rule{action: call}, ruleFor("/coppice.v1.SessionService/CloneSession"))
	assert.Equal(t, rule{action: call, administrative: true}, ruleFor("/coppice.v1.BillingService/SetPlan"))
	assert.True(t, ruleFor("/coppice.v1.BillingService/GetPlan").refusalsOnly)
	assert.Equal(t, readsFile, ruleFor("/coppice.v1.FileService/GetChecksum"))
}

func TestEveryMethodThatViewersCannotCallIsRecordedUnlessItReads(t *testing.T) {
	viewer := &auth.Principal{Caller: &v1.Caller{Organisation: auth.OperatorOrganisation, Role: v1.Role_ROLE_VIEWER}}
	unrecorded := 0
	protoregistry.GlobalFiles.RangeFilesByPackage("coppice.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				method := fmt.Sprintf("/%s/%s", service.FullName(), service.Methods().Get(j).Name())
				if viewer.CheckMethod(method) != nil && ruleFor(method).refusalsOnly {
					unrecorded++
					assert.Regexp(t, `/(List|Get|Watch)[A-Z]|^PortService/(Read|Write|Close)Connection$|/VerifyAuditLog$`, shortName(method))
				}
			}
		}
		return true
	})
	assert.Positive(t, unrecorded)
}
