/** The offline diff: the explorer over two embedded graphs. */

import { mount } from "../app/mount";
import type { App } from "../app/state";
import type { Embedded } from "../generated/graph/schema";
import type { ComparisonView } from "../generated/questions/compare/view/graphs";
import { EmbeddedSource } from "../sources/embedded";
import type { Source } from "../sources/source";

type Graph = Omit<Embedded, "omitted_scopes">;

export function mountDiff(host: HTMLElement, data: unknown): void {
  mountComparison(host, data as Parameters<typeof mountComparison>[1], "88vh");
}

export function mountComparison(
  host: HTMLElement,
  file: { before: Graph; after: Graph; view: ComparisonView },
  height: string,
): App {
  const before: Source = new EmbeddedSource(file.before);
  const after: Source = new EmbeddedSource(file.after);
  const source: Source = {
    request: (request, signal) =>
      (request.side === "before" ? before : after).request(request, signal),
  };
  const selected = file.after.document?.ops[file.view.most_added ?? file.view.first ?? -1]?.label;
  return mount(host, source, { height, state: { comparison: file.view, selected } });
}
