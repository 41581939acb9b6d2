/**
 * Refuses what would hang the page or leave it half drawn: cycles, positions that point at nothing,
 * and ids that are not unique. Python checks the finer rules when it writes or loads a snapshot.
 */

import type { Snapshot } from "../generated/export/snapshots";
import { checkLimit, checkLimits } from "../notes/model";

const OUTSIDE = -1;

export function demand(condition: unknown, cause: string): asserts condition {
  if (!condition) throw new Error(cause);
}

function checkRefs(where: string, kind: string, indexes: unknown[], table: unknown[]): void {
  const bad = indexes.find((index) => index != null && !((index as number) in table));
  demand(bad === undefined, `${where} refers to ${kind} ${bad}, which does not exist`);
}

function checkUnique(kind: string, ids: string[]): void {
  const seen = new Set<string>();
  for (const id of ids) demand(seen.size < seen.add(id).size, `duplicate ${kind}: ${id}`);
}

export function checkStructure(snapshot: Snapshot, maxLevels: number): void {
  const { document, notes, overview } = snapshot;
  const { ops, calls, modules, params } = document;
  const checkSpan = (where: string, { start, stop }: { start: number; stop: number }) =>
    demand(
      0 <= start && start <= stop && stop <= ops.length,
      `${where} spans ops that do not exist`,
    );

  demand(calls[0]?.parent === null, "the first call must be the root, with no parent");
  const levels: number[] = [];
  for (const [index, call] of calls.entries()) {
    const where = `call ${index}`;
    checkRefs(where, "module", [call.module], modules);
    checkRefs(where, "parent call", [call.parent], calls);
    checkSpan(where, call);
    demand(!index || call.parent !== null, `${where} has no parent`);
    // A parent comes first, which rules out every cycle.
    demand((call.parent ?? -1) < index, `${where} is in a cycle, or before its parent`);
    const level = (levels[call.parent ?? -1] ?? -1) + 1;
    checkLimit(level, maxLevels, "levels of modules");
    levels.push(level);
  }
  for (const [index, { args = [], parents = [], ...op }] of ops.entries()) {
    const where = `op ${index}`;
    const feeders = [...parents, ...args.map((arg) => arg.op)];
    demand(op.index === index, `${where} has the id ${op.index}`);
    checkRefs(where, "call", [op.call], calls);
    checkRefs(where, "op", feeders, ops);
    checkRefs(
      where,
      "parameter",
      args.map((arg) => arg.param),
      params,
    );
    demand(
      feeders.every((it) => (it ?? -1) < index),
      `${where} is in a cycle, or before its parent`,
    );
  }

  // Each scope may be reached once, so the scopes form a tree.
  const waiting = new Map([...overview.scopes, ...snapshot.scopes].map((it) => [it.id, it]));
  demand(overview.root.scope, "the graph has no root scope");
  const nodes = [overview.root];
  for (const node of nodes) {
    checkSpan(`the node ${node.key}`, node);
    if (!node.scope) continue;
    const scope = waiting.get(node.scope);
    demand(scope, `scope ${node.scope} is missing, or is in a cycle`);
    waiting.delete(scope.id);
    for (const inner of scope.nodes) nodes.push(inner);
    const ends = scope.edges.flatMap(({ source, target }) => [source, target]);
    checkRefs(
      `an edge of scope ${scope.id}`,
      "node",
      ends.filter((end) => end !== OUTSIDE),
      scope.nodes,
    );
  }

  // Notes point at labels and are edited by id, so a duplicate would misplace one.
  checkUnique(
    "op label",
    ops.map(({ label }) => label),
  );
  checkUnique(
    "note id",
    [...notes.views, ...notes.steps, ...notes.threads].map(({ id }) => id),
  );
  checkLimits(notes);
}
