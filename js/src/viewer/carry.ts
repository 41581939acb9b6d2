/** Moves notes to a newer snapshot, with the marks that analysis/notes_carry.py gives them. */

import type { Anchor, Notes, View } from "../generated/records/notes";
import type { Arg } from "../generated/records/schema";
import { isLost, labelOf } from "../notes/model";
import { type Graph, type Pairs, stem } from "./pairs";

// An anchor keeps this many lines about its original target; all of them are compared.
const MAX_CONTEXT = 12;

export class Carrier {
  private readonly old: Graph;
  private readonly now: Graph;
  /** The old items that are certainly gone. */
  private readonly gone = new Set<number>();
  private readonly samePicture: boolean;

  constructor(private readonly pairs: Pairs) {
    [this.old, this.now] = pairs.graphs;
    for (const { side, item, certain } of pairs.unpaired) {
      if (certain && !side) for (const each of [item, ...this.old.span(item)]) this.gone.add(each);
    }
    for (const [a, b] of pairs.partners[0]) {
      if (a >= 0 && this.old.sortOf(a) !== this.now.sortOf(b)) this.gone.add(a);
    }
    const [was, is] = pairs.graphs.map((graph) =>
      JSON.stringify(
        graph.document.ops.map((op) => [
          op.label,
          graph.place("call", op.call).key,
          op.parents,
          op.shape,
        ]),
      ),
    );
    this.samePicture = was === is;
  }

  notes(notes: Notes): Notes {
    const view = (view: View): View => ({
      ...view,
      selection: view.selection && this.anchor(view.selection),
      open: view.open.map(this.anchor),
      // Folds are only a hint, and the explorer finds its way to the open modules without them.
      unfolded: this.samePicture ? view.unfolded : [],
      camera: this.samePicture ? view.camera : { ...view.camera, outdated: true },
    });
    return {
      ...notes,
      views: notes.views.map(view),
      steps: notes.steps.map(view),
      threads: notes.threads.map((it) => ({ ...it, anchor: this.anchor(it.anchor) })),
    };
  }

  readonly anchor = (anchor: Anchor): Anchor => {
    if (isLost(anchor)) return anchor;
    const { old, now } = this;
    const kind = anchor.kind === "edge" ? "op" : anchor.kind;
    const table = old.document[`${kind}s`];
    const keys = anchor.kind === "edge" ? [anchor.key, anchor.source] : [anchor.key];
    const before = keys.map((key) =>
      table.findIndex((_, index) => keyOf(old, kind, index) === key),
    );
    if (before.includes(-1)) return { ...anchor, status: "target missing" };
    const context = contextOf(old, anchor.kind, before);
    const original = anchor.original ?? {
      label: labelOf(anchor),
      context: context.slice(0, MAX_CONTEXT),
    };
    const after = before.map((index) => this.partner(kind, index));
    if (after.includes(-1)) {
      const isGone = (index: number) => {
        const ops = opsOf(old, kind, index);
        if (this.partner(kind, index) >= 0) return false;
        return ops.length ? ops.every((op) => this.gone.has(op)) : this.gone.has(~index);
      };
      return {
        ...anchor,
        status: before.some(isGone) ? "target missing" : "target ambiguous",
        original,
      };
    }
    const [index = 0, from] = after;
    if (from !== undefined && !now.op(index).parents?.includes(from)) {
      return { ...anchor, status: "target missing", original };
    }
    // Once changed, it differs from its original however often it is carried on.
    const same =
      anchor.status !== "context changed" &&
      context.join("\n") === contextOf(now, anchor.kind, after).join("\n");
    const [key = "", source] = after.map((each) => keyOf(now, kind, each));
    return {
      kind: anchor.kind,
      key,
      source,
      status: same ? "unchanged" : "context changed",
      original,
    };
  };

  /** The position of a record in the newer snapshot, or -1. */
  private partner(kind: Kind, index: number): number {
    const partners = this.pairs.partners[0];
    if (kind === "call") return ~(partners.get(~index) ?? 0);
    if (kind === "op") return this.gone.has(index) ? -1 : (partners.get(index) ?? -1);
    // A parameter is found where a paired op reads it, under the same name.
    const name = stem(keyOf(this.old, kind, index));
    const found = opsOf(this.old, kind, index).flatMap((op) => {
      const position = this.old.op(op).args?.findIndex(({ param }) => param === index) ?? -1;
      const param = this.now.document.ops[this.partner("op", op)]?.args?.[position]?.param;
      return param != null && stem(keyOf(this.now, kind, param)) === name ? [param] : [];
    });
    return new Set(found).size === 1 ? (found[0] ?? -1) : -1;
  }
}

type Kind = Exclude<Anchor["kind"], "edge">;

const keyOf = (graph: Graph, kind: Kind, index: number) =>
  kind === "param" ? (graph.document.params[index]?.address ?? "") : graph.place(kind, index).key;

function opsOf(graph: Graph, kind: Kind, index: number): number[] {
  if (kind === "param")
    return graph.where(({ args }) => args?.some(({ param }) => param === index));
  return graph.span(kind === "call" ? ~index : index);
}

/** What a target is and what surrounds it, in lines that people can read. */
function contextOf(graph: Graph, kind: Anchor["kind"], [index = 0, from = 0]: number[]): string[] {
  const tensor = (record?: { dtype?: string; shape?: number[] | null }) =>
    `${record?.dtype ?? ""}[${record?.shape?.join(", ") ?? ""}]`;
  const place = (index: number) => {
    const { name, func, call } = graph.op(index);
    const { address } = graph.module(call);
    return (name || func) + (address && ` in ${address}`);
  };
  const value = (op: number) => `${place(op)}: ${tensor(graph.op(op))}`;
  const parameter = (at: number) =>
    `${keyOf(graph, "param", at)}: ${tensor(graph.document.params[at])}`;
  const argument = ({ op, param, text }: Arg) =>
    param != null ? parameter(param) : op != null ? value(op) : text;
  const args = (op: number) => graph.op(op).args ?? [];
  const surroundings = (op: number) => [
    value(op) + (graph.op(op).mutates == null ? "" : " (in place)"),
    ...args(op).map((arg) => `argument ${arg.name} is ${argument(arg)}`),
    ...(graph.readers[op] ?? []).map((reader) => `feeds ${place(reader)}`),
  ];
  if (kind === "edge") {
    const names = args(index)
      .filter(({ op }) => op === from)
      .map(({ name }) => `as argument ${name}`);
    return [`from ${value(from)}`, `to ${value(index)}`, ...names];
  }
  const ops = opsOf(graph, kind, index);
  if (kind === "param") return [parameter(index), ...ops.map((op) => `read by ${place(op)}`)];
  const head =
    kind === "call" ? [`${graph.module(index).type} at ${graph.module(index).address}`] : [];
  return [...head, ...ops.flatMap(surroundings)];
}
