/** The controls above the graph. */

import { savePicture } from "../graph/save";
import { overlaysOf } from "./overlays";
import { Search } from "./Search";
import type { App } from "./state";

const ICONS = {
  Fit: "M2,6V2h4M10,2h4v4M14,10v4h-4M6,14H2v-4M6,6h4v4h-4z",
  "Expand all": "M4,6l4,-4l4,4M4,10l4,4l4,-4",
  "Collapse all": "M4,2l4,4l4,-4M4,14l4,-4l4,4",
  "Full screen": "M9,2h5v5M14,2l-5,5M7,14H2V9M2,14l5,-5",
  "Side bar": "M2,3h12v10H2zM10,3v10",
};

function Tool({ name, onClick }: { name: keyof typeof ICONS; onClick(event: Event): unknown }) {
  return (
    <button type="button" class="tool" title={name} aria-label={name} onClick={onClick}>
      <svg width="16" height="16" aria-hidden="true">
        <path d={ICONS[name]} />
      </svg>
    </button>
  );
}

const shellOf = (event: Event) => (event.currentTarget as Element).closest(".explorer");

export function Toolbar({ app }: { app: App }) {
  const overlays = overlaysOf(app);
  const { hidePlumbing, panel } = app;
  const save = (event: Event, format: "svg" | "png") => {
    const picture = shellOf(event)?.querySelector<SVGSVGElement>(".picture");
    if (picture) savePicture(picture, app.overview.peek()?.name ?? "", format).catch(app.report);
  };
  return (
    <div class="toolbar">
      <Search app={app} />
      {app.plugins.map(({ Toolbar }, index) => Toolbar && <Toolbar key={index} />)}
      <select
        aria-label="Overlay"
        disabled={app.overview.value?.lacks_totals}
        value={app.overlay.value}
        onChange={(event) => {
          app.overlay.value = event.currentTarget.value;
        }}
      >
        <option value="">No overlay</option>
        {overlays.map(({ name }) => (
          <option key={name}>{name}</option>
        ))}
      </select>
      <button
        type="button"
        title="Hide the ops that only rearrange a tensor: view, transpose, contiguous and the like"
        aria-pressed={hidePlumbing.value}
        onClick={() =>
          app.steadily(() => {
            hidePlumbing.value = !hidePlumbing.peek();
          })
        }
      >
        Hide views
      </button>
      <span class="tools">
        <Tool name="Fit" onClick={() => app.fit()} />
        <Tool name="Expand all" onClick={() => app.expandAll()} />
        <Tool name="Collapse all" onClick={() => app.collapseAll()} />
        {(["svg", "png"] as const).map((format) => (
          <button
            key={format}
            type="button"
            class="tool"
            title={`Save the graph as ${format.toUpperCase()}`}
            onClick={(event) => save(event, format)}
          >
            {format.toUpperCase()}
          </button>
        ))}
        <Tool
          name="Full screen"
          onClick={(event) =>
            document.fullscreenElement
              ? document.exitFullscreen()
              : shellOf(event)?.requestFullscreen().catch(app.report)
          }
        />
        <Tool
          name="Side bar"
          onClick={() => {
            panel.value = panel.peek() ? "" : "Inspector";
          }}
        />
      </span>
    </div>
  );
}
