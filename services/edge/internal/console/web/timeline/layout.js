// Arranges a family as a tree whose lines never cross. A column is one step of history. A
// row is a session up to its present, or what a rollback has left behind.

/** The fewest ticks that are worth folding. */
const minFolded = 2;

/**
 * Returns the rows.
 * @type {(family: Relative[], unfolded: Set<string>) => Point[][]}
 */
export function layOut(family, unfolded) {
  const points = link(family);
  /** @type {Point[][]} */
  const rows = [];
  const waiting = [...points.values()].filter((point) => !point.parent);
  for (let first; (first = waiting.pop()); ) {
    const row = fold(chain(first), unfolded);
    const start = first.parent ? first.parent.column + 1 : 0;
    row.forEach((point, i) => Object.assign(point, { row: rows.length, column: start + i, parent: row[i - 1] ?? point.parent }));
    rows.push(row);
    // The latest branch goes nearest, so that earlier ones pass to the left of it.
    for (const point of row) waiting.push(...point.children.filter((child) => child !== successor(point)).reverse());
  }
  return rows;
}

/** @param {Relative[]} family */
function link(family) {
  /** @type {Map<string, Point>} */
  const points = new Map();
  /** @type {(id: string, kind: Point["kind"], session: Session, ...snapshots: Snapshot[]) => void} */
  const add = (id, kind, session, ...snapshots) => void points.set(id, { id, kind, session, snapshots, children: [], row: 0, column: 0 });
  const oldestFirst = family.toSorted((a, b) => Date.parse(a.session.createTime) - Date.parse(b.session.createTime) || a.session.id.localeCompare(b.session.id));
  for (const { session, snapshots } of oldestFirst) {
    add(session.id, "start", session);
    for (const snapshot of snapshots.toReversed()) add(snapshot.id, "snapshot", session, snapshot);
    add(`${session.id}-now`, "now", session);
  }
  for (const point of points.values()) {
    const { session, kind, snapshots } = point;
    if (kind === "start") {
      point.parent = points.get(session.parentSnapshotId) ?? points.get(session.parentSessionId);
    } else {
      // A point whose parent is gone is attached to the start of its session.
      const parent = points.get(snapshots[0]?.parentSnapshotId ?? session.headSnapshotId);
      point.parent = parent?.session === session ? parent : points.get(session.id);
    }
    point.parent?.children.push(point);
  }
  for (const now of points.values()) {
    for (let point = now; now.kind === "now" && point.kind !== "start" && point.parent; point = point.parent) {
      point.parent.children = [point, ...point.parent.children.filter((child) => child !== point)];
    }
  }
  return points;
}

/** @param {Point} point */
const successor = (point) => point.children.find((child) => child.session === point.session);

/** @param {Point} first */
function chain(first) {
  const row = [first];
  for (let next = successor(first); next; next = successor(next)) row.push(next);
  return row;
}

/** @type {(row: Point[], unfolded: Set<string>) => Point[]} */
function fold(row, unfolded) {
  /** @type {(point: Point | undefined) => boolean} */
  const routine = (point) => {
    const snapshot = point?.snapshots[0];
    return snapshot?.cause === "SNAPSHOT_CAUSE_SCHEDULE" && !snapshot.beforeCommand && !unfolded.has(snapshot.id);
  };
  /** @type {Point[]} */
  const shown = [];
  /** @type {Point[]} */
  let run = [];
  for (const [i, point] of row.entries()) {
    // The newest tick is the likeliest to be wanted.
    if (routine(point) && point.children.length === 1 && row[i + 1] && row[i + 1]?.kind !== "now") {
      run.push(point);
      continue;
    }
    const [first] = run;
    if (first && run.length >= minFolded) run = [{ ...first, kind: "ticks", snapshots: run.flatMap((tick) => tick.snapshots), children: [] }];
    shown.push(...run, point);
    run = [];
  }
  return shown;
}
