/** Notes as plain data: their limits, and the questions that are asked about anchors. */

import type { Anchor, Notes, View } from "../generated/records/notes";

export const NO_NOTES: Notes = { views: [], steps: [], threads: [], opening: null };

export function checkLimit(count: number, limit: number, unit: string): void {
  if (count <= limit) return;
  const [found, most] = [count, limit].map((value) => value.toLocaleString("en"));
  throw new Error(`${found} ${unit}, past the limit of ${most}`);
}

/** Throws for notes that Python would refuse as too many or too long. */
export function checkLimits({ views, steps, threads }: Notes): void {
  const messages = threads.flatMap((thread) => thread.messages);
  checkLimit(views.length, 50, "views");
  checkLimit(steps.length, 50, "steps");
  checkLimit(threads.length, 200, "threads");
  checkLimit(messages.length, 1000, "messages");
  const texts = [
    ...[...views, ...steps].flatMap(({ title, note }) => [title, note]),
    ...messages.flatMap(({ author, text }) => [author, text]),
  ];
  for (const text of texts) checkLimit(characters(text), 4000, "characters");
}

/** As Python counts them: an emoji is one. */
function characters(text: string): number {
  let count = 0;
  for (const _ of text) count += 1;
  return count;
}

export const labelOf = ({ kind, key, source }: Anchor) =>
  kind === "edge" ? `${source} → ${key}` : key;

/** A lost anchor keeps the keys of an older graph, which may name something else in this one. */
export const isLost = ({ status }: Anchor) =>
  status === "target missing" || status === "target ambiguous";

export const countOf = ({ views, steps, threads }: Notes) =>
  views.length + steps.length + threads.length;

export const anchorsOf = ({ selection, open }: View) => (selection ? [selection, ...open] : open);

/** What each note is about. A view that selects nothing is about nothing. */
export const marksOf = ({ views, steps, threads }: Notes) => [
  ...[...views, ...steps].flatMap(({ selection }) => selection ?? []),
  ...threads.map(({ anchor }) => anchor),
];

/** The list with the item at `index` moved one place up (-1) or down (1). */
export function moved<T>(items: T[], index: number, by: -1 | 1): T[] {
  return items.toSpliced(index, 1).toSpliced(index + by, 0, ...items.slice(index, index + 1));
}

/** The list with the item of this id changed. */
export const changed = <T extends { id: string }>(items: T[], id: string, change: Partial<T>) =>
  items.map((item) => (item.id === id ? { ...item, ...change } : item));

// `crypto.randomUUID` is missing where Jupyter is served over plain HTTP.
export const newId = () => Math.random().toString(36).slice(2, 12);
