/** Moves notes to a newer snapshot, with the marks that analysis/matching/notes_carry.py gives them. */

import type { Anchor, Notes, Original, View } from "../generated/records/notes";
import { isLost, labelOf } from "../notes/model";
import { type Graph, stem } from "./graph";
import { Pairs } from "./pairs";
import {
  changesBetween,
  checksum,
  contextOf,
  Descriptions,
  type Kind,
  keyOf,
  MAX_LINES,
  opsOf,
  type Target,
} from "./targets";

/** For a lost anchor, the graph in which it last had a target, and that anchor. */
const homes = new WeakMap<Anchor, [Graph, Anchor]>();

export class Carrier {
  private readonly old: Graph;
  private readonly now: Graph;
  /** The old items that are certainly gone. */
  private readonly gone = new Set<number>();
  private readonly samePicture: boolean;
  private readonly earlier = new Map<Graph, Carrier>();
  private readonly descriptions = new Map<Graph, Descriptions>();

  constructor(private readonly pairs: Pairs) {
    [this.old, this.now] = pairs.graphs;
    for (const { side, item, certain } of pairs.unpaired) {
      if (certain && !side && !pairs.doubtful.has(item))
        for (const each of [item, ...this.old.span(item)]) this.gone.add(each);
    }
    for (const [a, b] of pairs.partners[0]) {
      const [old, now] = a < 0 ? [] : [this.old.op(a), this.now.op(b)];
      if (old?.func !== now?.func || old?.name !== now?.name) this.gone.add(a);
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
    const home = homes.get(anchor);
    if (home) {
      const carrier = this.earlier.get(home[0]) ?? new Carrier(new Pairs([home[0], this.now]));
      this.earlier.set(home[0], carrier);
      return carrier.anchor(home[1]);
    }
    if (isLost(anchor)) return this.foundAgain(anchor);
    const { kind, key, source } = anchor;
    const table = this.old.document[kind === "edge" ? "ops" : (`${kind}s` as const)];
    const before = (kind === "edge" ? [key, source] : [key]).map((each) =>
      table.findIndex((_, index) => keyOf(this.old, kind, index) === each),
    );
    if (before.includes(-1)) return { ...anchor, status: "target missing" };
    const was = contextOf(this.old, kind, before);
    const original = anchor.original ?? {
      label: labelOf(anchor),
      context: was.slice(0, MAX_LINES),
      checksum: checksum(was),
    };
    const after = this.partners(kind, before);
    if (!after) return this.lost(anchor, original, before);
    const now = contextOf(this.now, kind, after);
    const same = was.join("\n") === now.join("\n") && anchor.status !== "context changed";
    const changes = changesBetween(was, now, original.changes);
    return this.placed(kind, after, original, changes, same || original.checksum === checksum(now));
  };

  private placed(
    kind: Kind,
    target: Target,
    original: Original,
    changes: string[],
    same: boolean,
  ): Anchor {
    const [key = "", source] = target.map((index) => keyOf(this.now, kind, index));
    return {
      kind,
      key,
      source,
      status: same ? "unchanged" : "context changed",
      original: { ...original, changes: same ? [] : changes, last_seen: [] },
    };
  }

  private described(graph: Graph): Descriptions {
    const found = this.descriptions.get(graph) ?? new Descriptions(graph);
    this.descriptions.set(graph, found);
    return found;
  }

  private lost(anchor: Anchor, original: Original, before: Target): Anchor {
    const { kind } = anchor;
    const isGone = (index: number) => {
      const ops = opsOf(this.old, kind, index);
      return ops.length ? ops.every((op) => this.gone.has(op)) : this.gone.has(~index);
    };
    const unpaired = before.filter((index) => this.partner(kind, index) < 0);
    const doubted = unpaired.length && !unpaired.some(isGone);
    const words = this.described(this.old).of(kind, before);
    // Words that fit something else in this graph would lead to that in the next.
    const last_seen = this.described(this.now).fitting(kind, words).length ? [] : words;
    const status = doubted ? "target ambiguous" : "target missing";
    const lost: Anchor = { ...anchor, status, original: { ...original, last_seen } };
    homes.set(lost, [this.old, anchor]);
    return lost;
  }

  /** For an anchor that was lost when its file was saved. */
  private foundAgain(anchor: Anchor): Anchor {
    const { kind, original } = anchor;
    if (!original?.last_seen?.length) return anchor;
    const [fitting, rival] = this.described(this.now).fitting(kind, original.last_seen);
    if (!fitting || rival) return anchor;
    const now = contextOf(this.now, kind, fitting);
    // A line that the original seems to lack may be among those that it did not keep.
    const changes = changesBetween(original.context, now).filter(
      (line) => original.context.length < MAX_LINES || line.startsWith("was"),
    );
    return this.placed(kind, fitting, original, changes, original.checksum === checksum(now));
  }

  private partners(kind: Kind, before: Target): Target | undefined {
    const after = before.map((index) => this.partner(kind, index));
    const [index = 0, from] = after;
    if (after.includes(-1)) return;
    if (from === undefined || this.now.op(index).parents?.includes(from)) return after;
  }

  /** The position of a record in the newer snapshot, or -1. */
  private partner(kind: Kind, index: number): number {
    if (kind !== "param") {
      const item = kind === "call" ? ~index : index;
      const partner = this.pairs.partners[0].get(item);
      if (partner === undefined || this.gone.has(item) || this.pairs.doubtful.has(item)) return -1;
      return kind === "call" ? ~partner : partner;
    }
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
