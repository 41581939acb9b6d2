/** The rules between a snapshot's records: those of records/validate.py and export/snapshots.py. */

import type { Snapshot } from "../generated/export/snapshots";
import type { Notes } from "../generated/records/notes";
import type { Document, OpRecord } from "../generated/records/schema";
import { anchorsOf, checkLimit, checkLimits, isLost, labelOf } from "../notes/model";
import { Records } from "../sources/records";

const SCHEMA_ID = "torchlens_nb/1";
const OUTSIDE = -1;

type Index = number | null | undefined;

export function demand(condition: unknown, cause: string): asserts condition {
  if (!condition) throw new Error(cause);
}

function checkRefs(where: string, kind: string, indexes: Index[], { length }: unknown[]): void {
  const bad = indexes.find((index) => index != null && !(0 <= index && index < length));
  if (bad !== undefined) throw new Error(`${where} refers to ${kind} ${bad}, which does not exist`);
}

function checkUnique(kind: string, ids: string[]): void {
  const seen = new Set<string>();
  for (const id of ids) {
    demand(!seen.has(id), `duplicate ${kind}: ${id}`);
    seen.add(id);
  }
}

function checkSpan(
  where: string,
  { start, stop }: { start: number; stop: number },
  ops: unknown[],
) {
  demand(0 <= start && start <= stop && stop <= ops.length, `${where} spans ops that do not exist`);
}

export function checkDocument(document: Document, maxLevels: number): void {
  const { schema, ops, calls, modules, params } = document;
  demand(schema === SCHEMA_ID, `unsupported version ${schema}; this release reads ${SCHEMA_ID}`);
  demand(calls[0]?.parent === null, "the first call must be the root, with no parent");
  checkUnique(
    "op label",
    ops.map(({ label }) => label),
  );
  checkUnique(
    "module address",
    modules.map(({ address }) => address),
  );
  for (const [index, module] of modules.entries()) {
    checkRefs(`module ${index}`, "parameter", module.params ?? [], params);
  }
  const levels: number[] = [];
  for (const [index, call] of calls.entries()) {
    const where = `call ${index}`;
    checkRefs(where, "module", [call.module], modules);
    checkRefs(where, "parent call", [call.parent], calls);
    checkRefs(where, "op", call.outputs ?? [], ops);
    checkSpan(where, call, ops);
    demand(index === 0 || call.parent !== null, `${where} has no parent`);
    // A parent comes first, which rules out every cycle.
    demand((call.parent ?? -1) < index, `${where} is in a cycle, or before its parent`);
    levels.push((levels[call.parent ?? -1] ?? -1) + 1);
  }
  checkLimit(
    levels.reduce((a, b) => Math.max(a, b)),
    maxLevels,
    "levels of modules",
  );
  for (const [index, op] of ops.entries()) {
    demand(op.index === index, `op ${index} has the id ${op.index}`);
    checkOp(document, op);
  }
  checkRefs("the failure", "op", [document.failure?.op], ops);
  checkRefs("the backward pass", "op", document.backward?.seeds ?? [], ops);
}

function checkOp({ ops, calls, params }: Document, op: OpRecord): void {
  const { index, args = [], parents = [], harmed_by = [], nonfinite } = op;
  const where = `op ${index}`;
  const feeders = [
    ...parents,
    ...args.flatMap((arg) => [arg, ...(arg.writes ?? [])]).map((it) => it.op),
  ];
  const origins = [...harmed_by, ...(nonfinite?.origins ?? []), nonfinite?.mask];
  checkRefs(where, "call", [op.call], calls);
  checkRefs(where, "op", [...feeders, ...origins], ops);
  checkRefs(where, "parameter", [...args.map((arg) => arg.param), nonfinite?.cause?.param], params);
  checkRefs(where, "argument", [op.mutates, op.aliases], args);
  demand(
    feeders.every((feeder) => (feeder ?? -1) < index),
    `${where} is in a cycle, or before its parent`,
  );
}

/** The scopes must form one tree, and every edge in them must be one that the ops have. */
export function checkScopes({
  overview,
  scopes: others,
  document: { ops, calls },
}: Snapshot): void {
  const scopes = [...overview.scopes, ...others];
  checkUnique(
    "scope",
    scopes.map(({ id }) => id),
  );
  const waiting = new Map(scopes.map((scope) => [scope.id, scope]));
  demand(overview.root.scope, "the graph has no root scope");
  const nodes = [overview.root];
  for (const node of nodes) {
    checkSpan(`the node ${node.key}`, node, ops);
    checkRefs(`the node ${node.key}`, "call", [node.call], calls);
    if (!node.scope) continue;
    const scope = waiting.get(node.scope);
    demand(scope, `scope ${node.scope} is missing, or is in a cycle`);
    waiting.delete(scope.id);
    for (const inner of scope.nodes) nodes.push(inner);
    for (const { source, target, ops: senders, consumer } of scope.edges) {
      const where = `an edge of scope ${scope.id}`;
      checkRefs(
        where,
        "node",
        [source, target].filter((end) => end !== OUTSIDE),
        scope.nodes,
      );
      checkRefs(where, "op", [...senders, consumer], ops);
      const real = ops[consumer]?.parents?.includes(senders[0] ?? -1);
      demand(real, `${where} joins ops that are not connected`);
    }
  }
  demand(!waiting.size, `scope ${waiting.keys().next().value} has no parent`);
}

export function checkNotes(notes: Notes, document: Document): void {
  const { views, steps, threads, opening } = notes;
  checkLimits(notes);
  checkUnique(
    "note id",
    [...views, ...steps, ...threads].map(({ id }) => id),
  );
  demand(
    opening === null || views.some(({ id }) => id === opening),
    `the opening view ${opening} does not exist`,
  );
  const records = new Records(document);
  const ops = new Map(document.ops.map((op) => [op.label, op]));
  const keys = {
    op: ops,
    call: new Set(document.calls.map((_, index) => records.place("call", index).key)),
    param: new Set(document.params.map(({ address }) => address)),
  };
  const anchors = [...[...views, ...steps].flatMap(anchorsOf), ...threads.map((it) => it.anchor)];
  for (const anchor of anchors.filter((each) => !isLost(each))) {
    const { kind, key, source = "" } = anchor;
    const found =
      kind === "edge"
        ? ops.get(key)?.parents?.includes(ops.get(source)?.index ?? -1)
        : keys[kind].has(key);
    demand(found, `a note is on the ${kind} ${labelOf(anchor)}, which does not exist`);
  }
}
