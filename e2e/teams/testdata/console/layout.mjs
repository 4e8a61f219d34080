import assert from "node:assert/strict";
import { test } from "node:test";

import { layOut } from "../../../../services/edge/internal/console/web/timeline/layout.js";

function relative(id, ticks, parentSnapshotId = "") {
  const snapshots = Array.from({ length: ticks }, (_, i) => ({ id: `${id}${i}`, cause: "SNAPSHOT_CAUSE_SCHEDULE", parentSnapshotId: i ? `${id}${i - 1}` : "" }));
  return { session: { id, parentSnapshotId, headSnapshotId: snapshots.at(-1)?.id ?? "", createTime: "2030-01-01T00:00:00Z" }, snapshots: snapshots.reverse() };
}

test("a large family is folded, and no line crosses a row", () => {
  const root = relative("root", 900);
  // A rollback has left the last hundred behind.
  root.session.headSnapshotId = "root799";
  const forks = Array.from({ length: 48 }, (_, i) => relative(`fork${i}-`, i, i < 40 ? `root${(i % 8) * 110}` : `fork${i - 20}-3`));
  const rows = layOut([root, ...forks], new Set());
  const points = rows.flat();

  assert.equal(rows.length, 50);
  assert.equal(rows[0].at(-1).id, "root-now");
  assert.ok(Math.max(...points.map((point) => point.column)) < 25);
  const drawn = points.flatMap((point) => point.snapshots.map(({ id }) => id));
  assert.deepEqual(drawn.sort(), [root, ...forks].flatMap((one) => one.snapshots.map(({ id }) => id)).sort());
  for (const [first] of rows.slice(1)) {
    assert.ok(points.includes(first.parent));
    for (const [between] of rows.slice(first.parent.row + 1, first.row)) assert.ok(between.column >= first.column);
  }
  assert.equal(layOut([root], new Set(drawn)).flat().length, 902);
});
