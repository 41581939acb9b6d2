/** What differs between two snapshots, in the form in which Python reports a comparison. */

import { counted } from "../app/format";
import type { ComparisonView, Entry } from "../generated/questions/compare/view/graphs";
import type { Arg, OpRecord, ParamRecord } from "../generated/records/schema";
import { type Graph, stem } from "./graph";
import type { Pairs, Unpaired } from "./pairs";

const REDACTED = "<redacted>";
const DEVICE = /^(device\(type=)?'?(cpu|cuda|mps|xpu|meta)\b/;
// How many paired ancestors are remembered for an op that has no partner.
const MAX_ANCESTORS = 32;
const MAX_NAMED = 8;
const WHICH_IS_A_GUESS = "A snapshot has no weights to tell which, so the one marked is a guess.";

const show = (value: unknown) =>
  Array.isArray(value) ? `[${value.join(", ")}]` : `${value || "none"}`;

export function compareSnapshots(pairs: Pairs): ComparisonView {
  const changes = new Changes(pairs);
  const [before, after] = pairs.graphs;
  const entries = [...changes.entries.values()];
  const inSections = (...names: string[]) =>
    entries.filter(({ section }) => names.includes(section));
  const partners = after.document.ops.map(({ index }) => pairs.partners[1].get(index) ?? -1);
  const paired = [...partners.keys()].filter((index) => partners[index] !== -1);
  const [made, seen] = [inSections("computation", "wiring"), inSections("observation")];
  const unsure = inSections("unmatched").length;
  const facts = [
    made.length && `${counted(made.length, "change")} in computation or wiring`,
    seen.length && counted(seen.length, "runtime difference"),
    unsure && `${counted(unsure, "part")} could not be matched`,
  ].filter(Boolean);
  const partial = pairs.graphs.some(({ document }) => document.outcome !== "complete");
  const notes = [
    `Coverage: ${counted(paired.length, "op")} matched, of ${before.document.ops.length} before and ${partners.length} after.`,
    partial && "A capture is not complete, so nothing counts as added or removed.",
    changes.redacted && `Not compared: ${counted(changes.redacted, "redacted argument")}.`,
    unsure && "The viewer pairs only what is certain. tl.compare in Python may match more.",
    "Each side is one execution path: code that did not run is not compared.",
  ];
  return {
    status: made.length || seen.length ? "different" : "inconclusive",
    headline:
      facts.join("; ") || "No difference found in the architecture; snapshots hold no values",
    findings: {},
    notes: notes.filter((line) => typeof line === "string"),
    plot: null,
    first: null,
    entries,
    partners,
    keys: Object.fromEntries(changes.keys),
    errors: {},
    diverging: [],
    skipped: { "a snapshot holds no values": paired },
    heatmaps: {},
  };
}

class Changes {
  readonly entries = new Map<string, Entry>();
  /** For the keys of calls and parameters in `after`, those in `before`. */
  readonly keys = new Map<string, string>();
  redacted = 0;
  private readonly before: Graph;
  private readonly after: Graph;
  private readonly params = [
    new Map<ParamRecord, ParamRecord>(),
    new Map<ParamRecord, ParamRecord>(),
  ];
  /** For each op that was added or removed, the nearest paired ops above it, by position in `before`. */
  private readonly ancestors = [new Map<number, Origins>(), new Map<number, Origins>()];

  constructor(private readonly pairs: Pairs) {
    [this.before, this.after] = pairs.graphs;
    this.unpaired();
    for (const [b, a] of [...pairs.partners[1]].sort(([x], [y]) => x - y)) {
      if (b < 0) this.calls(~a, ~b);
      else this.ops(this.before.op(a), this.after.op(b));
    }
    const [was = {}, now = {}] = pairs.graphs.map(({ document }): Record<string, unknown> => {
      const { training, ...others } = document.conditions;
      return { mode: training ? "train" : "eval", grad_mode: "grad", ...others };
    });
    for (const name of Object.keys({ ...was, ...now })) {
      this.differ("condition", name.replace("_", " "), "the run", was[name], now[name]);
    }
  }

  private add(
    section: Entry["section"],
    kind: string,
    subject: string,
    detail: string,
    ops: number[][] = [],
  ) {
    const key = JSON.stringify([section, kind, subject, detail]);
    const entry = this.entries.get(key) ?? {
      section,
      kind,
      subject,
      detail,
      before: [],
      after: [],
    };
    for (const op of ops[0] ?? []) entry.before.push(op);
    for (const op of ops[1] ?? []) entry.after.push(op);
    this.entries.set(key, entry);
  }

  private differ(
    section: Entry["section"],
    kind: string,
    subject: string,
    was: unknown,
    now: unknown,
    ops?: number[][],
  ) {
    if (show(was) !== show(now))
      this.add(section, kind, subject, `${show(was)} → ${show(now)}`, ops);
  }

  private unpaired(): void {
    // Neighbouring ops make one record, and each module call one of its own.
    const runs: (Unpaired & { items: number[] })[] = [];
    for (const each of this.pairs.unpaired) {
      const last = runs.at(-1);
      const graph = this.pairs.graphs[each.side];
      const follows = last && last.item >= 0 && last.item + last.items.length === each.item;
      const alike = follows && last.side === each.side && last.certain === each.certain;
      if (alike && graph.op(last.item).call === graph.op(each.item).call)
        last.items.push(each.item);
      else runs.push({ ...each, items: [each.item] });
    }
    for (const { side, item, items, certain } of runs) {
      const graph = this.pairs.graphs[side];
      const span = items.flatMap((each) => graph.span(each));
      const sort =
        items.slice(0, MAX_NAMED).map(graph.sortOf).join(", ") +
        (items.length > MAX_NAMED ? ", …" : "");
      const subject =
        item < 0 ? graph.module(~item).address : placeOf(graph, graph.op(item), items.length);
      const ops = side ? [[], span] : [span, []];
      if (certain) {
        const kind = side ? "added" : "removed";
        const likes = (item < 0 && this.pairs.candidates[side].get(item)) || [];
        const [first, last] = [likes[0] ?? item, likes.at(-1) ?? item];
        if (first === last) this.add("computation", kind, subject, sort, ops);
        else {
          const more = likes.filter((it) => !this.pairs.partners[side].has(it)).length;
          const row = [first, last].map((it) => graph.place("call", ~it).key).join(" to ");
          const which = `${more === 1 ? "one" : more} ${sort} among ${row}`;
          const sizes = [likes.length - more, likes.length];
          const detail = `${(side ? sizes : sizes.reverse()).join(" became ")}. ${WHICH_IS_A_GUESS}`;
          this.add("computation", kind, which, detail, ops);
        }
        for (const op of span) this.ancestors[side]?.set(op, []);
      } else {
        const detail = `${sort}; the other snapshot may have it, but no partner is certain`;
        this.add("unmatched", side ? "in after" : "in before", subject, detail, ops);
      }
    }
    for (const side of [0, 1] as const) {
      for (const op of [...(this.ancestors[side]?.keys() ?? [])].sort((a, b) => a - b)) {
        const above = (this.pairs.graphs[side].op(op).parents ?? []).map((it) =>
          this.originsOf(side, it),
        );
        const known = above.every((it) => it !== undefined);
        const nearest = known ? [...new Set(above.flat())].sort((a, b) => a - b) : undefined;
        this.ancestors[side]?.set(op, nearest?.slice(-MAX_ANCESTORS));
      }
    }
  }

  private originsOf(side: 0 | 1, op: number): Origins {
    const partner = this.pairs.partners[side].get(op);
    return partner === undefined ? this.ancestors[side]?.get(op) : [side ? partner : op];
  }

  private calls(a: number, b: number): void {
    const { before, after } = this;
    const [old, now] = [before.module(a), after.module(b)];
    this.keys.set(after.place("call", b).key, before.place("call", a).key);
    if (!b) return;
    if (old.type !== now.type) {
      this.differ("computation", "class", now.address, old.type, now.type, [
        before.span(~a),
        after.span(~b),
      ]);
    }
    const modes = (...modules: (typeof old)[]) =>
      modules.map((it) => (it.training ? "train" : "eval")).join(" → ");
    if (
      !old.training !== !now.training &&
      modes(old, now) !== modes(before.module(0), after.module(0))
    ) {
      this.add("condition", "mode", now.address, modes(old, now));
    }
  }

  private ops(old: OpRecord, now: OpRecord): void {
    const { before, after } = this;
    const [subject, ops] = [placeOf(after, now), [[old.index], [now.index]]];
    for (const name of ["shape", "dtype", "layout", "placements"] as const) {
      this.differ("observation", name, "results", old[name], now[name], ops);
    }
    this.differ("computation", "intervention", subject, old.intervention, now.intervention, ops);
    if (old.func !== now.func) {
      // The record of a module's new class already says so.
      if (before.module(old.call).type === after.module(now.call).type || !now.call) {
        this.differ("computation", "replaced", subject, old.func, now.func, ops);
      }
      return;
    }
    // A new mode, dtype or device shows in arguments too, but is reported on its own.
    const switched = !before.module(old.call).training !== !after.module(now.call).training;
    const recast = old.dtype !== now.dtype || old.device !== now.device;
    const byName = ({ args = [] }: OpRecord) => new Map(args.map((arg) => [arg.name, arg]));
    const [oldArgs, newArgs] = [byName(old), byName(now)];
    for (const name of new Set([...oldArgs.keys(), ...newArgs.keys()])) {
      const [a, b] = [oldArgs.get(name), newArgs.get(name)];
      const detail = `${name}: ${describe(before, a)} → ${describe(after, b)}`;
      const texts = [a?.text, b?.text];
      if (a && b && a.text == null && b.text == null) {
        const same = this.sameOperand([old, now], a, b);
        if (same === undefined) this.add("unmatched", "operand", subject, detail, ops);
        else if (!same) this.add("wiring", "rewired", subject, `operand ${detail}`, ops);
      } else if (a && b && texts.includes(REDACTED)) this.redacted += 1;
      else if (a && b && (a.text === b.text || (switched && name === "training"))) continue;
      else if (
        texts.every(
          (text) =>
            DEVICE.test(text ?? "") || (recast && /^torch\.|e\+38$|^-65504/.test(text ?? "")),
        )
      )
        continue;
      else this.add("computation", "arguments", subject, `argument ${detail}`, ops);
    }
    const dtypeIn = (graph: Graph, op: OpRecord) => graph.op(op.parents?.[0] ?? op.index).dtype;
    const explained = switched || recast || dtypeIn(before, old) !== dtypeIn(after, now);
    if (!explained || old.mutates !== now.mutates) {
      this.differ("wiring", "memory", subject, memoryOf(old), memoryOf(now), ops);
    }
  }

  /** Undefined when that is not certain. */
  private sameOperand([old, now]: [OpRecord, OpRecord], a: Arg, b: Arg): boolean | undefined {
    const [was, is] = [
      this.before.document.params[a.param ?? -1],
      this.after.document.params[b.param ?? -1],
    ];
    if (was && is) {
      const names = namesOf(this.before, old, was);
      const constants = was.kind === "constant" && is.kind === "constant";
      if (!constants && !namesOf(this.after, now, is).some((name) => names.includes(name)))
        return false;
      this.parameters(was, is, [[old.index], [now.index]]);
      return true;
    }
    if (a.op == null || b.op == null) return undefined;
    const [from, to] = [this.originsOf(0, a.op), this.originsOf(1, b.op)];
    const writes = (side: 0 | 1, { writes = [] }: Arg) =>
      `${writes.map(({ op }) => this.originsOf(side, op) ?? side - 2)}`;
    if (!from || !to || writes(0, a) !== writes(1, b)) return undefined;
    if (!from.length || !to.length || from.some((op) => to.includes(op))) return true;
    // Two like ops that seem to have swapped operands may as well have swapped places.
    const like = this.after.items[now.call]?.filter((item) => this.after.sortOf(item) === now.func);
    return like?.length === 1 ? false : undefined;
  }

  private parameters(was: ParamRecord, now: ParamRecord, ops: number[][]): void {
    this.keys.set(now.address, was.address);
    const section = now.kind === "parameter" ? "computation" : "observation";
    this.differ(section, "resized", now.address, was.shape, now.shape, ops);
    this.differ("observation", "dtype", "parameters", was.dtype, now.dtype, ops);
    for (const [side, own, partner] of [
      [0, was, now],
      [1, now, was],
    ] as const) {
      const first = this.params[side]?.get(own) ?? partner;
      this.params[side]?.set(own, first);
      const detail = `${side ? "now" : "no longer"} the same tensor as ${first.address}`;
      if (first !== partner)
        this.add("wiring", side ? "tied" : "untied", partner.address, detail, ops);
    }
  }
}

/** Positions in `before`; undefined for what descends from an unmatched op. */
type Origins = number[] | undefined;

function placeOf(graph: Graph, { label, call }: OpRecord, count = 1): string {
  const [layer, { address }] = [label.split(":")[0], graph.module(call)];
  return `${count > 1 ? counted(count, "op") : layer} in ${address || graph.document.name}`;
}

function describe(graph: Graph, arg?: Arg): string {
  if (!arg) return "not given";
  return arg.text ?? graph.document.params[arg.param ?? -1]?.address ?? graph.op(arg.op ?? 0).label;
}

function memoryOf({ args, mutates, aliases }: OpRecord): string {
  if (mutates != null) return `writes operand ${args?.[mutates]?.name} in place`;
  return aliases == null
    ? "has memory of its own"
    : `shares the memory of operand ${args?.[aliases]?.name}`;
}

/** What the op's module calls a parameter; a tied one has several names. */
function namesOf(graph: Graph, op: OpRecord, { address, aliases = [] }: ParamRecord): string[] {
  const inside = `${graph.module(op.call).address}.`;
  return [address, ...aliases].map((name) =>
    name.startsWith(inside) ? name.slice(inside.length) : inside === "." ? name : stem(name),
  );
}
