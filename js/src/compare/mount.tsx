/** The offline diff: the explorer over two embedded graphs. */

import { mount } from "../app/mount";
import type { View } from "../generated/explorer/compare_view";
import type { Embedded } from "../generated/graph/schema";
import { EmbeddedSource } from "../sources/embedded";
import type { Source } from "../sources/source";

export function mountDiff(host: HTMLElement, data: unknown): void {
  const file = data as { before: Embedded; after: Embedded; view: View };
  const before: Source = new EmbeddedSource(file.before);
  const after: Source = new EmbeddedSource(file.after);
  const source: Source = {
    request: (request, signal) =>
      (request.side === "before" ? before : after).request(request, signal),
  };
  const selected = file.after.document?.ops[file.view.first ?? -1]?.label;
  mount(host, source, { height: "88vh", state: { comparison: file.view, selected } });
}
