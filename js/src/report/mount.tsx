/** In a report the explorer takes the static graph's place, and the tables select in it. */

import { mount } from "../app/mount";
import type { Details, Embedded } from "../generated/graph/schema";
import type { Source } from "../generated/records/schema";
import { reportNotes } from "../notes/file";
import { mountReportChart } from "../run/mount";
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
    Value: Thumbnails,
    // A note needs the records that it is anchored to.
    ...(embedded.document && reportNotes()),
  });
  // Only now, so that a browser which cannot run the explorer still has the picture.
  document.getElementById("static-graph")?.remove();
  mountReportChart((address) => {
    document.getElementById("graph")?.scrollIntoView();
    void app.select(address);
  });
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

/** Borrowed from the Arrays section, so that the file holds each picture once. */
function Thumbnails({ details }: { details: Details }) {
  if (details.op?.kind === "failed") return null;
  const { key } = details.place;
  const figures = [...document.querySelectorAll(`figure[data-key="${CSS.escape(key)}"]`)];
  if (!figures.length) return <p class="muted">This value is not embedded in the report.</p>;
  return (
    <>
      {figures.map((figure) => {
        const name = figure.querySelector("h3")?.textContent;
        const { src, alt, width, height } = figure.querySelector("img") ?? {};
        return (
          <div key={name}>
            <h3>{name === key ? "Value" : name}</h3>
            <img
              src={src}
              alt={alt}
              width={width}
              height={height}
              style="image-rendering: pixelated; outline: 2px solid #dde1e8"
            />
            {[...figure.querySelectorAll("figcaption p")].map((line) => (
              <div class="muted" key={line}>
                {line.textContent}
              </div>
            ))}
          </div>
        );
      })}
    </>
  );
}
