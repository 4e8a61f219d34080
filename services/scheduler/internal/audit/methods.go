package audit

import (
	"path"
	"slices"
	"strings"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// rule says how the calls of a method are recorded. Refusals are always recorded.
type rule struct {
	action coppicev1.AuditAction
	// refusalsOnly calls are not recorded unless they are refused.
	refusalsOnly bool
	// sampled calls are recorded once a minute for each key and target.
	sampled bool
	// administrative records are visible only to admins. A change is also recorded before it is made.
	administrative bool
	// recordedByCredentials calls, if they succeed, are recorded by the credentials service in
	// the same transaction as their change.
	recordedByCredentials bool
}

var (
	// readVerbs begin the names of the methods that change nothing.
	readVerbs = []string{"Get", "List", "Watch", "Find", "ServerReflection"}
	// workServices are the services whose calls are not administrative.
	workServices = []string{"SessionService", "SnapshotService", "ProcessService", "FileService", "PortService", "TemplateService", "EventService"}

	readsFile       = rule{action: coppicev1.AuditAction_AUDIT_ACTION_READ_FILE}
	writesFile      = rule{action: coppicev1.AuditAction_AUDIT_ACTION_WRITE_FILE}
	startsCommand   = rule{action: coppicev1.AuditAction_AUDIT_ACTION_COMMAND}
	setsSecret      = rule{action: coppicev1.AuditAction_AUDIT_ACTION_SET_SECRET, administrative: true, recordedByCredentials: true}
	answersApproval = rule{action: coppicev1.AuditAction_AUDIT_ACTION_APPROVAL, administrative: true}
	readsOnly       = rule{action: coppicev1.AuditAction_AUDIT_ACTION_CALL, refusalsOnly: true}
	sendsInput      = rule{action: coppicev1.AuditAction_AUDIT_ACTION_CALL, sampled: true}

	rules = map[string]rule{
		coppicev1.FileService_MakeDirectory_FullMethodName: writesFile,
		coppicev1.FileService_MoveFile_FullMethodName:      writesFile,
		coppicev1.FileService_RemoveFile_FullMethodName:    writesFile,
		coppicev1.FileService_WriteFile_FullMethodName:     writesFile,
		coppicev1.FileService_WriteFiles_FullMethodName:    writesFile,

		coppicev1.FileService_StatFile_FullMethodName:  readsFile,
		coppicev1.FileService_ReadFile_FullMethodName:  readsFile,
		coppicev1.FileService_DiffFiles_FullMethodName: readsFile,

		coppicev1.ProcessService_StartProcess_FullMethodName:   startsCommand,
		coppicev1.ProcessService_RunProcess_FullMethodName:     startsCommand,
		coppicev1.ProcessService_AttachProcess_FullMethodName:  readsOnly,
		coppicev1.ProcessService_WriteInput_FullMethodName:     sendsInput,
		coppicev1.ProcessService_ResizeTerminal_FullMethodName: sendsInput,

		coppicev1.FileService_CloseTransfer_FullMethodName: readsOnly,
		coppicev1.FileService_FlushWatch_FullMethodName:    readsOnly,

		// A connection gets one record, when it is opened.
		coppicev1.PortService_OpenConnection_FullMethodName:  {action: coppicev1.AuditAction_AUDIT_ACTION_OPEN_PORT},
		coppicev1.PortService_ReadConnection_FullMethodName:  readsOnly,
		coppicev1.PortService_WriteConnection_FullMethodName: readsOnly,
		coppicev1.PortService_CloseConnection_FullMethodName: readsOnly,

		coppicev1.SecretService_SetSecret_FullMethodName:    setsSecret,
		coppicev1.SecretService_FinishSignIn_FullMethodName: setsSecret,
		coppicev1.SecretService_DeleteSecret_FullMethodName: {action: coppicev1.AuditAction_AUDIT_ACTION_DELETE_SECRET, administrative: true, recordedByCredentials: true},

		coppicev1.ApprovalService_Approve_FullMethodName: answersApproval,
		coppicev1.ApprovalService_Deny_FullMethodName:    answersApproval,

		coppicev1.PolicyService_TestPolicy_FullMethodName:    readsOnly,
		coppicev1.AuditService_VerifyAuditLog_FullMethodName: {action: coppicev1.AuditAction_AUDIT_ACTION_CALL, administrative: true, refusalsOnly: true},
	}
)

// ruleFor has cautious defaults. A method that is not in rules is recorded unless its name
// says that it only reads, and is administrative unless it belongs to one of workServices.
func ruleFor(method string) rule {
	if r, ok := rules[method]; ok {
		return r
	}
	service, name := path.Split(shortName(method))
	r := rule{
		action:         coppicev1.AuditAction_AUDIT_ACTION_CALL,
		refusalsOnly:   slices.ContainsFunc(readVerbs, func(verb string) bool { return strings.HasPrefix(name, verb) }),
		administrative: !slices.Contains(workServices, path.Clean(service)),
	}
	switch {
	case service == "FileService/" && r.refusalsOnly:
		return readsFile
	case service == "EncryptionService/":
		r.action = coppicev1.AuditAction_AUDIT_ACTION_ENCRYPTION
	}
	return r
}

// shortName returns SERVICE/METHOD, without the package.
func shortName(method string) string { return method[strings.LastIndex(method, ".")+1:] }
