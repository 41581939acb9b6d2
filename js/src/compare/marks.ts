/** The colour of each op in a comparison, and of a box that holds many. */

import type { ComparisonView, Entry } from "../generated/questions/compare/view/graphs";

export type Side = "before" | "after";

/** In order of precedence: a box takes the first that it holds. */
export const COLOURS = {
  added: "#3f9e6b",
  removed: "#d4574e",
  changed: "#9470cf",
  unmatched: "#8b94a3",
  "values differ": "#e0913c",
  "new shape": "#3aa6b0",
  "new dtype": "#5b9bd5",
  matched: "var(--tl-bg)",
};
export type Mark = keyof typeof COLOURS;
const ORDER = Object.keys(COLOURS) as Mark[];

export function markOfEntry({ section, kind }: Entry): Mark {
  if (section === "unmatched") return "unmatched";
  if (kind === "added" || kind === "removed") return kind;
  if (section !== "observation") return "changed";
  if (kind === "dtype") return "new dtype";
  return ["shape", "layout", "placements"].includes(kind) ? "new shape" : "values differ";
}

/** For each marked op of one run, the position of its mark in the order of precedence. */
export function marksOf(
  view: Pick<ComparisonView, "entries" | "diverging" | "partners">,
  side: Side,
) {
  const marks = new Map<number, number>();
  const put = (op: number, mark: Mark) =>
    marks.set(op, Math.min(ORDER.indexOf(mark), marks.get(op) ?? ORDER.length));
  for (const entry of view.entries) {
    for (const op of entry[side]) put(op, markOfEntry(entry));
  }
  for (const op of view.diverging) {
    put(side === "after" ? op : (view.partners[op] ?? -1), "values differ");
  }
  return marks;
}

/** A box is added or removed only as a whole; one that gained or lost some ops has changed. */
export function markOf(marks: Map<number, number>, start: number, stop: number): Mark {
  let [first, last] = [ORDER.length, 0];
  for (let op = start; op < stop; op++) {
    const rank = marks.get(op) ?? ORDER.length;
    [first, last] = [Math.min(first, rank), Math.max(last, rank)];
  }
  return ORDER[first === last ? first : Math.max(first, ORDER.indexOf("changed"))] ?? "matched";
}

export function reverse(partners: number[]): number[] {
  const reversed: number[] = [];
  partners.forEach((partner, index) => {
    if (partner >= 0) reversed[partner] = index;
  });
  return reversed;
}
