// Which actions to offer a user. The API enforces the permissions.

/** @param {Caller} caller */
export const mayWork = (caller) => ["ROLE_DEVELOPER", "ROLE_ADMIN"].includes(caller.role);

/** @param {Caller} caller */
export const mayDecide = (caller) => ["ROLE_APPROVER", "ROLE_ADMIN"].includes(caller.role);

/** @param {Caller} caller */
export const seesNodes = (caller) => caller.organisation === "default";

/** @param {Caller} caller */
export const mayOperate = (caller) => seesNodes(caller) && caller.role === "ROLE_ADMIN";
