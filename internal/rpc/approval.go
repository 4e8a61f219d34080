package rpc

// ApprovalHeader is the response header in which a call that is held names its approval.
const ApprovalHeader = "coppice-approval"
