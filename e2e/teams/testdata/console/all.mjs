// The console's tests share one browser and one session.

import "./layout.mjs";
import "./sign-in.mjs";
import "./sessions.mjs";
import "./isolation.mjs";
import "./approvals.mjs";
