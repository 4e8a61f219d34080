package api

import (
	"path"
	"slices"
	"strings"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// treatment is how the audit log takes the calls of a method. Refusals are recorded whatever it says.
type treatment struct {
	action coppicev1.AuditAction
	// quiet calls are not recorded otherwise.
	quiet bool
	// sampled calls are recorded once a minute for each key and target.
	sampled bool
	// administrative calls, unless they are quiet, are recorded before they are carried out.
	administrative bool
	// selfRecorded calls are recorded by the credentials service, in one transaction with their change.
	selfRecorded bool
}

var (
	// readVerbs begin the names of the methods that change nothing.
	readVerbs = []string{"Get", "List", "Watch", "Find", "ServerReflection"}
	// workServices are those that are not administrative.
	workServices = []string{"SessionService", "SnapshotService", "ProcessService", "FileService", "PortService", "TemplateService", "EventService"}

	readsFile     = treatment{action: coppicev1.AuditAction_AUDIT_ACTION_READ_FILE}
	writesFile    = treatment{action: coppicev1.AuditAction_AUDIT_ACTION_WRITE_FILE}
	startsCommand = treatment{action: coppicev1.AuditAction_AUDIT_ACTION_COMMAND}
	setsSecret    = treatment{action: coppicev1.AuditAction_AUDIT_ACTION_SET_SECRET, administrative: true, selfRecorded: true}
	decides       = treatment{action: coppicev1.AuditAction_AUDIT_ACTION_APPROVAL, administrative: true}
	readsOnly     = treatment{action: coppicev1.AuditAction_AUDIT_ACTION_CALL, quiet: true}
	types         = treatment{action: coppicev1.AuditAction_AUDIT_ACTION_CALL, sampled: true}

	treatments = map[string]treatment{
		coppicev1.FileService_MakeDirectory_FullMethodName: writesFile,
		coppicev1.FileService_MoveFile_FullMethodName:      writesFile,
		coppicev1.FileService_RemoveFile_FullMethodName:    writesFile,
		coppicev1.FileService_WriteFile_FullMethodName:     writesFile,

		coppicev1.FileService_StatFile_FullMethodName:  readsFile,
		coppicev1.FileService_ReadFile_FullMethodName:  readsFile,
		coppicev1.FileService_DiffFiles_FullMethodName: readsFile,

		coppicev1.ProcessService_StartProcess_FullMethodName:   startsCommand,
		coppicev1.ProcessService_RunProcess_FullMethodName:     startsCommand,
		coppicev1.ProcessService_AttachProcess_FullMethodName:  readsOnly,
		coppicev1.ProcessService_WriteInput_FullMethodName:     types,
		coppicev1.ProcessService_ResizeTerminal_FullMethodName: types,

		coppicev1.FileService_CloseTransfer_FullMethodName: readsOnly,

		// The opening of a connection stands for all that passes over it.
		coppicev1.PortService_OpenConnection_FullMethodName:  {action: coppicev1.AuditAction_AUDIT_ACTION_OPEN_PORT},
		coppicev1.PortService_ReadConnection_FullMethodName:  readsOnly,
		coppicev1.PortService_WriteConnection_FullMethodName: readsOnly,
		coppicev1.PortService_CloseConnection_FullMethodName: readsOnly,

		coppicev1.SecretService_SetSecret_FullMethodName:    setsSecret,
		coppicev1.SecretService_FinishSignIn_FullMethodName: setsSecret,
		coppicev1.SecretService_DeleteSecret_FullMethodName: {action: coppicev1.AuditAction_AUDIT_ACTION_DELETE_SECRET, administrative: true, selfRecorded: true},

		coppicev1.ApprovalService_Approve_FullMethodName: decides,
		coppicev1.ApprovalService_Deny_FullMethodName:    decides,

		coppicev1.PolicyService_TestPolicy_FullMethodName:    readsOnly,
		coppicev1.AuditService_VerifyAuditLog_FullMethodName: {action: coppicev1.AuditAction_AUDIT_ACTION_CALL, administrative: true, quiet: true},
	}
)

// treatmentOf errs on the side of the log: a method that nobody has thought of is recorded
// unless its name says that it reads, and as administrative if its service is new.
func treatmentOf(method string) treatment {
	if t, ok := treatments[method]; ok {
		return t
	}
	service, name := path.Split(shortName(method))
	t := treatment{
		action:         coppicev1.AuditAction_AUDIT_ACTION_CALL,
		quiet:          slices.ContainsFunc(readVerbs, func(verb string) bool { return strings.HasPrefix(name, verb) }),
		administrative: !slices.Contains(workServices, path.Clean(service)),
	}
	switch {
	case service == "FileService/" && t.quiet:
		return readsFile
	case service == "EncryptionService/":
		t.action = coppicev1.AuditAction_AUDIT_ACTION_ENCRYPTION
	}
	return t
}

// shortName is SERVICE/METHOD, without the package.
func shortName(method string) string { return method[strings.LastIndex(method, ".")+1:] }
