/** In a report the explorer takes the static graph's place, and the tables select in it. */

import { mount } from "../app/mount";
import type { Details, Embedded } from "../generated/graph/schema";
import type { Source } from "../generated/records/schema";
import { EmbeddedSource } from "../sources/embedded";

/** Each line of code is in the file once, and `source_of` gives its position for each op. */
interface ReportData {
  embedded: Embedded;
  sources: (Source | null)[];
  source_of: number[];
}

export function mountReport(host: HTMLElement, data: unknown): void {
  const { embedded, sources, source_of } = data as ReportData;
  for (const op of embedded.document?.ops ?? []) op.source = sources[source_of[op.index] ?? -1];
  const app = mount(host, new EmbeddedSource(embedded), {
    height: "max(480px, 100vh - 190px)",
    Value: Thumbnail,
  });
  // Only now, so that a browser which cannot run the explorer still has the picture.
  document.getElementById("static-graph")?.remove();
  if (!embedded.document) return;

  for (const table of document.querySelectorAll("#modules table, #ops table")) {
    table.classList.add("selects");
    table.addEventListener("click", ({ target }) => {
      const name = (target as Element).closest("td:first-child");
      if (!name || getSelection()?.toString()) return;
      document.getElementById("graph")?.scrollIntoView();
      void app.select(name.textContent);
    });
  }
}

/** The selection's thumbnail, borrowed from the Arrays section so that the file holds it once. */
function Thumbnail({ details }: { details: Details }) {
  const figure = document.querySelector(`figure[data-name="${CSS.escape(details.place.key)}"]`);
  const image = figure?.querySelector("img");
  if (!figure || !image) return <p class="muted">This value is not embedded in the report.</p>;
  return (
    <>
      <img src={image.src} alt={image.alt} />
      {[...figure.querySelectorAll("figcaption p")].map((line) => (
        <p class="muted" key={line}>
          {line.textContent}
        </p>
      ))}
    </>
  );
}
