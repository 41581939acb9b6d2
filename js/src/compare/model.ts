/** The state of a comparison in the explorer: which run is shown, and how its ops fared. */

import { computed, signal, untracked } from "@preact/signals";
import type { App } from "../app/state";
import type { Node, Place } from "../generated/graph/schema";
import type { ComparisonView, Entry } from "../generated/questions/compare/view/graphs";
import { type Source, withFields } from "../sources/source";
import { type Mark, markOf, marksOf, reverse, type Side } from "./marks";

export const NAMES: Record<Side, string> = { before: "Before", after: "After" };

export class Comparison {
  readonly view = signal<ComparisonView | undefined>(undefined);
  readonly side = computed<Side>(() =>
    this.app.source.value === this.sources.before ? "before" : "after",
  );
  readonly showDifference = signal(true);
  readonly sources: Record<Side | "difference", Source>;
  /** A selection with no partner, which comes back when its own side does. */
  private parked = "";
  private wanted: Side = "after";

  private readonly facts = computed(() => {
    const view = this.view.value;
    if (!view) return undefined;
    const partners = { after: view.partners, before: reverse(view.partners) };
    const keys = Object.entries(view.keys);
    return {
      partners,
      keys: { after: new Map(keys), before: new Map(keys.map(([now, was]) => [was, now])) },
      marks: { before: marksOf(view, "before"), after: marksOf(view, "after") },
    };
  });

  constructor(readonly app: App) {
    const on = (side: string) => withFields(app.source.peek(), { side });
    this.sources = { before: on("before"), after: on("after"), difference: on("difference") };
    // Python, or another view of the widget, may switch sides too.
    app.effect(() => {
      const side = app.synced<Side>("side").value ?? "after";
      if (this.view.value && side !== this.wanted) untracked(() => this.show(side));
    });
  }

  /** A kernel sends the view in pieces, so that no message is too large. */
  async fetch(): Promise<void> {
    const decoder = new TextDecoder();
    let text = "";
    for (let offset = 0, total = 1; offset < total; ) {
      const request = { type: "compare_view", offset };
      const { result, buffers } = await this.sources.after.request<number>(
        request,
        this.app.signal,
      );
      for (const piece of buffers) {
        text += decoder.decode(piece, { stream: true });
        offset += piece.byteLength;
      }
      total = result;
    }
    this.view.value = JSON.parse(text);
  }

  /** The op's position in each run, where it has one. */
  pair(index: number): Partial<Record<Side, number>> {
    const side = this.side.value;
    const partner = this.facts.value?.partners[side][index] ?? -1;
    return { [side]: index, [other(side)]: partner < 0 ? undefined : partner };
  }

  /** What to select in the other run in place of this. */
  partner(place: Place): string | number | undefined {
    const side = this.side.value;
    if (place.kind === "call" || place.kind === "param") {
      return this.facts.value?.keys[side].get(place.key);
    }
    return this.pair(place.start)[other(side)];
  }

  mark(node: Node): Mark | null {
    const marks = this.facts.value?.marks[this.side.value];
    return marks ? markOf(marks, node.start, node.stop) : null;
  }

  /** The largest error that a node's ops have, or that one adds; null when none was compared. */
  error(node: Node, kind: "relative" | "added" = "relative"): number | null {
    const view = this.view.value;
    let largest: number | null = null;
    for (let index = node.start; view && index < node.stop; index++) {
      const after = this.pair(index).after;
      if (after === undefined || this.skipped.value.has(after)) continue;
      const error = kind === "added" ? view.added?.[after] : view.errors[after]?.[0];
      largest = Math.max(largest ?? 0, error ?? 0);
    }
    return largest;
  }

  /** By op of `after`, why its values were not compared. */
  readonly skipped = computed(() => {
    const reasons = Object.entries(this.view.value?.skipped ?? {});
    return new Map(reasons.flatMap(([reason, ops]) => ops.map((op) => [op, reason] as const)));
  });

  /** Shows a run, with `key` selected or else the partner of the selection. */
  async show(side: Side, key?: string | number): Promise<unknown> {
    const { app } = this;
    if (side === this.side.peek()) return key === undefined || app.select(key);
    const selected = app.selection.peek();
    const target = key ?? (selected ? this.partner(selected) : this.parked);
    this.parked = selected && target === undefined ? selected.key : "";
    app.message.value = this.parked && `${this.parked} has no partner in ${NAMES[side]}.`;
    app.synced<Side>("side").value = this.wanted = side;
    return app.load(this.sources[side], target ?? "");
  }

  /** Goes to a record, staying on this side if it has ops here. */
  reveal(entry: Entry): Promise<unknown> {
    const side = entry[this.side.peek()].length ? this.side.peek() : other(this.side.peek());
    return this.show(side, entry[side][0]);
  }
}

export function other(side: Side): Side {
  return side === "before" ? "after" : "before";
}
