// What the console uses of proto/coppice/v1, in protobuf's JSON form: 64-bit numbers,
// enums, times and durations are strings, and bytes are base64.

interface Caller { organisation: string; keyId: string; keyName: string; user: string; role: string; project: string }
interface Size { cpus: number; memoryBytes: string; diskBytes: string }
interface Usage { cpus: number; memoryBytes: string; diskBytes: string }
interface Decision { verdict: string; rule: string; reason: string; ceiling: boolean }
interface Party { keyName: string; user: string }

interface Session {
  id: string; name: string; state: string; stateReason: string; template: string; size: Size;
  labels: Record<string, string>; node: string; isolation: string; project: string; user: string;
  parentSessionId: string; parentSnapshotId: string; headSnapshotId: string; snapshotProblem: string;
  createTime: string; suspendTime?: string; deleteTime?: string; undo: boolean;
  egress?: { allow: { host: string }[]; secrets: string[]; policy: string };
  ingress?: { publicPorts: number[]; allPortsPublic: boolean };
  idlePolicy?: { pauseAfter?: string; suspendAfter?: string };
  snapshotSchedule?: { diskInterval?: string; fullInterval?: string };
  activity?: { awakeReasons: string[]; idleFor?: string };
}

interface Snapshot {
  id: string; name: string; sessionId: string; kind: string; durability: string; cause: string;
  parentSnapshotId: string; createTime: string; beforeCommand: string;
}

interface SessionEvent { cursor: string; time: string; type: string; message: string; snapshotId: string }

interface FileInfo {
  path: string; rawPath: string; type: string; size: string; mode: number; owner: string; group: string;
  modifyTime: string; linkTarget: string;
}

interface FileChange { path: string; kind: string; content: string; before?: FileInfo; after?: FileInfo }

interface AuditRecord {
  sequence: string; time: string; sessionId: string; action: string; decision?: Decision; host: string; port: number;
  method: string; path: string; queryNames: string[]; secrets: string[]; tool: string; error: string;
}

interface Approval {
  id: string; state: string; sessionId: string; sessionName: string; project: string; decision?: Decision;
  request: { kind: string; summary: string; scopes: string[]; details: { name: string; text: string; omittedBytes: string }[] };
  requester?: Party; decider?: Party; reason: string; forSession: boolean;
  createTime: string; expireTime?: string; decideTime?: string; useTime?: string;
}

interface FleetNode {
  id: string; ready: boolean; draining: boolean; problem: string; isolation: string; isolationReason: string;
  limit?: Size; promised?: Size; freeDiskBytes: string; sandboxes: number; warmSandboxes: number;
  poolHits: string; poolMisses: string; reportTime?: string;
}

type Paged<Field extends string, Item> = Record<Field, Item[]> & { nextPageToken: string };

/** The responses of the methods that the console calls. */
interface Responses {
  "KeyService/GetCaller": { caller: Caller };
  "KeyService/CreateLogin": { code: string };
  "KeyService/RedeemLogin": { secret: string };
  "KeyService/RevokeKey": object;
  "SessionService/CreateSession": { session: Session };
  "SessionService/GetSession": { session: Session };
  "SessionService/GetSessionUsage": Usage;
  "SessionService/ListSessions": Paged<"sessions", Session>;
  "SessionService/PauseSession": object;
  "SessionService/ResumeSession": object;
  "SessionService/SuspendSession": object;
  "SessionService/RestoreSession": object;
  "SessionService/DeleteSession": object;
  "SessionService/RollbackSession": object;
  "SessionService/ForkSession": { sessions: Session[] };
  "SnapshotService/CreateSnapshot": object;
  "SnapshotService/ListSnapshots": Paged<"snapshots", Snapshot>;
  "FileService/StatFile": { file: FileInfo };
  "FileService/ListDirectory": Paged<"files", FileInfo>;
  "FileService/ReadFile": { data: string };
  "FileService/DiffFiles": { fromSnapshotId: string; toSnapshotId: string; changes: FileChange[] };
  "EventService/WatchEvents": { event: SessionEvent };
  "AuditService/ListAuditRecords": Paged<"records", AuditRecord>;
  "ApprovalService/ListApprovals": Paged<"approvals", Approval>;
  "ApprovalService/Approve": object;
  "ApprovalService/Deny": object;
  "NodeService/ListNodes": Paged<"nodes", FleetNode>;
  "NodeService/DrainNode": object;
  "NodeService/UndrainNode": object;
}

/** Anything that can be rendered. A string is never parsed as HTML. */
type Child = Node | string | false | null | undefined | Child[];

/** A page's arguments. Its signal is aborted when the page is left. */
interface View { caller: Caller; query: URLSearchParams; signal: AbortSignal }

/** The arguments of a session's tab. */
interface SessionView extends View { session: () => Session; refresh: () => Promise<void> }

/** One of a family of forks, with its snapshots. */
interface Relative { session: Session; snapshots: Snapshot[] }

/** A point in the graph of a session and its forks. */
interface Point {
  id: string;
  kind: "start" | "snapshot" | "ticks" | "now";
  session: Session;
  /** Its snapshot, or the ticks that it stands for. */
  snapshots: Snapshot[];
  parent?: Point;
  /** The first continues this row, if it belongs to the same session. */
  children: Point[];
  row: number;
  column: number;
}

/** A message from the terminal's frame to its page. */
type FrameMessage = { size?: { columns: number; rows: number }; typed?: Uint8Array<ArrayBuffer>; shown?: true; leave?: true };
