package auth

import (
	reflectionv1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	reflectionv1alpha "google.golang.org/grpc/reflection/grpc_reflection_v1alpha"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// access says who may call each method. Nobody may call a method that is not listed.
var access = map[string]rule{
	reflectionv1.ServerReflection_ServerReflectionInfo_FullMethodName:      viewers | tokens,
	reflectionv1alpha.ServerReflection_ServerReflectionInfo_FullMethodName: viewers | tokens,

	coppicev1.KeyService_GetCaller_FullMethodName:          viewers | tokens | platform,
	coppicev1.KeyService_RevokeKey_FullMethodName:          viewers | tokens | noRateLimit,
	coppicev1.KeyService_CreateLogin_FullMethodName:        viewers,
	coppicev1.KeyService_RedeemLogin_FullMethodName:        loginCodes,
	coppicev1.KeyService_CreateSessionToken_FullMethodName: developers,
	coppicev1.KeyService_CreateKey_FullMethodName:          admins,
	coppicev1.KeyService_ListKeys_FullMethodName:           admins,

	coppicev1.OrganisationService_GetOrganisation_FullMethodName:    viewers | wholeOrganisation,
	coppicev1.OrganisationService_ListOrganisations_FullMethodName:  viewers | wholeOrganisation,
	coppicev1.OrganisationService_CreateOrganisation_FullMethodName: operators,
	coppicev1.OrganisationService_UpdateOrganisation_FullMethodName: operators | noRateLimit,
	coppicev1.OrganisationService_DeleteOrganisation_FullMethodName: operators,

	coppicev1.UsageService_ListUsage_FullMethodName: viewers | wholeOrganisation,

	coppicev1.TeamService_ListProjects_FullMethodName:  viewers,
	coppicev1.TeamService_SetProject_FullMethodName:    admins,
	coppicev1.TeamService_DeleteProject_FullMethodName: admins,
	coppicev1.TeamService_ListUsers_FullMethodName:     admins,
	coppicev1.TeamService_SetUser_FullMethodName:       admins,
	coppicev1.TeamService_DeleteUser_FullMethodName:    admins,

	coppicev1.SessionService_GetSession_FullMethodName:       viewers | tokens | platform,
	coppicev1.SessionService_GetSessionUsage_FullMethodName:  viewers | tokens,
	coppicev1.SessionService_ListSessions_FullMethodName:     viewers | tokens | platform,
	coppicev1.SessionService_CreateSession_FullMethodName:    developers,
	coppicev1.SessionService_ForkSession_FullMethodName:      developers,
	coppicev1.SessionService_UpdateSession_FullMethodName:    developers | platform,
	coppicev1.SessionService_DeleteSession_FullMethodName:    developers,
	coppicev1.SessionService_KeepSessionAlive_FullMethodName: developers | noRateLimit,
	coppicev1.SessionService_PauseSession_FullMethodName:     developers | tokens,
	coppicev1.SessionService_ResumeSession_FullMethodName:    developers | tokens | platform,
	coppicev1.SessionService_SuspendSession_FullMethodName:   developers | tokens | platform,
	coppicev1.SessionService_RestoreSession_FullMethodName:   developers | tokens | platform,
	coppicev1.SessionService_RollbackSession_FullMethodName:  developers | tokens,
	coppicev1.SessionService_UndoCommand_FullMethodName:      developers | tokens,

	coppicev1.SnapshotService_GetSnapshot_FullMethodName:    viewers | tokens,
	coppicev1.SnapshotService_FindSnapshot_FullMethodName:   viewers | tokens,
	coppicev1.SnapshotService_ListSnapshots_FullMethodName:  viewers | tokens,
	coppicev1.SnapshotService_CreateSnapshot_FullMethodName: developers | tokens,
	coppicev1.SnapshotService_MarkCommand_FullMethodName:    developers | tokens,
	coppicev1.SnapshotService_DeleteSnapshot_FullMethodName: developers,

	coppicev1.ProcessService_GetProcess_FullMethodName:     viewers | tokens,
	coppicev1.ProcessService_ListProcesses_FullMethodName:  viewers | tokens,
	coppicev1.ProcessService_AttachProcess_FullMethodName:  viewers | tokens | noRateLimit,
	coppicev1.ProcessService_StartProcess_FullMethodName:   developers | tokens,
	coppicev1.ProcessService_RunProcess_FullMethodName:     developers | tokens,
	coppicev1.ProcessService_SignalProcess_FullMethodName:  developers | tokens | platform,
	coppicev1.ProcessService_WriteInput_FullMethodName:     developers | tokens | noRateLimit | longRunning,
	coppicev1.ProcessService_ResizeTerminal_FullMethodName: developers | tokens | noRateLimit,

	coppicev1.FileService_StatFile_FullMethodName:       viewers | tokens,
	coppicev1.FileService_ListDirectory_FullMethodName:  viewers | tokens,
	coppicev1.FileService_ReadFile_FullMethodName:       viewers | tokens,
	coppicev1.FileService_WatchDirectory_FullMethodName: viewers | tokens,
	coppicev1.FileService_DiffFiles_FullMethodName:      viewers | tokens,
	coppicev1.FileService_CloseTransfer_FullMethodName:  viewers | tokens | noRateLimit,
	coppicev1.FileService_FlushWatch_FullMethodName:     viewers | tokens,
	coppicev1.FileService_MakeDirectory_FullMethodName:  developers | tokens,
	coppicev1.FileService_MoveFile_FullMethodName:       developers | tokens,
	coppicev1.FileService_RemoveFile_FullMethodName:     developers | tokens,
	coppicev1.FileService_WriteFiles_FullMethodName:     developers | tokens,
	coppicev1.FileService_WriteFile_FullMethodName:      developers | tokens,

	coppicev1.PortService_OpenConnection_FullMethodName:  developers | tokens | platform,
	coppicev1.PortService_ReadConnection_FullMethodName:  developers | tokens | platform | noRateLimit,
	coppicev1.PortService_WriteConnection_FullMethodName: developers | tokens | platform | noRateLimit | longRunning,
	coppicev1.PortService_CloseConnection_FullMethodName: developers | tokens | platform | noRateLimit,

	coppicev1.EventService_WatchEvents_FullMethodName: viewers | tokens,

	coppicev1.TemplateService_GetTemplate_FullMethodName:    viewers,
	coppicev1.TemplateService_ListTemplates_FullMethodName:  viewers,
	coppicev1.TemplateService_ImportTemplate_FullMethodName: developers | wholeOrganisation,
	coppicev1.TemplateService_CreateTemplate_FullMethodName: developers | wholeOrganisation,
	coppicev1.TemplateService_CopyTemplate_FullMethodName:   developers | wholeOrganisation,
	coppicev1.TemplateService_TagTemplate_FullMethodName:    developers | wholeOrganisation,
	coppicev1.TemplateService_DeleteTemplate_FullMethodName: developers | wholeOrganisation,

	coppicev1.PolicyService_GetPolicy_FullMethodName:     viewers,
	coppicev1.PolicyService_ListPolicies_FullMethodName:  viewers,
	coppicev1.PolicyService_TestPolicy_FullMethodName:    viewers,
	coppicev1.PolicyService_SetPolicy_FullMethodName:     admins,
	coppicev1.PolicyService_DeletePolicy_FullMethodName:  admins,
	coppicev1.PolicyService_GetCeiling_FullMethodName:    viewers,
	coppicev1.PolicyService_SetCeiling_FullMethodName:    admins,
	coppicev1.PolicyService_DeleteCeiling_FullMethodName: admins,

	coppicev1.ApprovalService_ListApprovals_FullMethodName:       viewers | tokens,
	coppicev1.ApprovalService_GetApproval_FullMethodName:         viewers | tokens,
	coppicev1.ApprovalService_WatchApprovals_FullMethodName:      viewers | tokens,
	coppicev1.ApprovalService_Approve_FullMethodName:             approvers,
	coppicev1.ApprovalService_Deny_FullMethodName:                approvers,
	coppicev1.ApprovalService_GetApprovalSettings_FullMethodName: admins,
	coppicev1.ApprovalService_SetApprovalTimeout_FullMethodName:  admins,
	coppicev1.ApprovalService_SetWebhook_FullMethodName:          admins,
	coppicev1.ApprovalService_DeleteWebhook_FullMethodName:       admins,

	coppicev1.SecretService_ListSecrets_FullMethodName:  viewers,
	coppicev1.SecretService_SetSecret_FullMethodName:    developers,
	coppicev1.SecretService_DeleteSecret_FullMethodName: developers,
	coppicev1.SecretService_StartSignIn_FullMethodName:  developers,
	coppicev1.SecretService_FinishSignIn_FullMethodName: developers,

	coppicev1.AuditService_ListAuditRecords_FullMethodName: viewers | tokens,
	coppicev1.AuditService_VerifyAuditLog_FullMethodName:   admins,

	coppicev1.EncryptionService_GetEncryption_FullMethodName:       viewers | wholeOrganisation,
	coppicev1.EncryptionService_SetEncryptionKey_FullMethodName:    admins,
	coppicev1.EncryptionService_RotateEncryptionKey_FullMethodName: admins,
	coppicev1.EncryptionService_UnsetEncryptionKey_FullMethodName:  admins,

	coppicev1.NodeService_ListNodes_FullMethodName:        operatorViewers | platform,
	coppicev1.NodeService_CreateJoinToken_FullMethodName:  operators,
	coppicev1.NodeService_RevokeJoinTokens_FullMethodName: operators,
	coppicev1.NodeService_DrainNode_FullMethodName:        operators,
	coppicev1.NodeService_UndrainNode_FullMethodName:      operators,
	coppicev1.NodeService_DeleteNode_FullMethodName:       operators,

	coppicev1.StorageService_MigrateStorage_FullMethodName:  operators,
	coppicev1.StorageService_RecoverSessions_FullMethodName: operators | platform,

	coppicev1.VaultService_MigrateVault_FullMethodName: operators,
}
