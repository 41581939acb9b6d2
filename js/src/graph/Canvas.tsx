/** The pannable surface that holds the picture, with its minimap, legend and keys. */

import { useComputed } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { overlaysOf, type Paint, paint } from "../app/overlays";
import type { App } from "../app/state";
import { neighbour, placeOf } from "./drawing";
import { Minimap } from "./Minimap";
import { Picture } from "./Picture";

export function Canvas({ app }: { app: App }) {
  const surface = useRef<HTMLDivElement>(null);
  const layer = useRef<HTMLDivElement>(null);
  const { camera } = app;
  useLayoutEffect(() => {
    if (surface.current && layer.current)
      return camera.attach(surface.current, layer.current, () => app.selectedShape.peek());
  }, [camera]);
  const drawing = app.drawing.value;
  const overlay = overlaysOf(app).find(({ name }) => name === app.overlay.value);
  const closed = drawing?.shapes.filter(({ inner }) => !inner).map(({ node }) => node) ?? [];
  const painted = overlay && !app.overview.value?.lacks_totals ? paint(overlay, closed) : undefined;
  const hint = useComputed(() => (camera.engaged.value ? "" : "Click, then scroll to zoom"));
  return (
    <>
      <div class="canvas">
        <div
          class="surface"
          ref={surface}
          role="application"
          // biome-ignore lint/a11y/noNoninteractiveTabindex: an application takes keys.
          tabIndex={0}
          onKeyDown={(event) => onKey(app, event.key) && event.preventDefault()}
          onPointerDown={() => {
            camera.engaged.value = true;
            surface.current?.focus({ preventScroll: true });
          }}
          onPointerLeave={() => {
            camera.engaged.value = false;
          }}
          onClick={({ detail }) => detail < 2 && app.pick(undefined)}
        >
          <div class="layer" ref={layer}>
            <div>{drawing && <Picture app={app} drawing={drawing} paint={painted} />}</div>
          </div>
        </div>
        <div class="hint">{hint}</div>
        {drawing && <Minimap camera={camera} drawing={drawing} />}
      </div>
      {painted && <Legend paint={painted} />}
    </>
  );
}

/** Acts on a key, and says whether it was one of ours. */
function onKey(app: App, key: string): boolean {
  const [drawing, from] = [app.drawing.peek(), app.selectedShape.peek()];
  if (key.startsWith("Arrow") && drawing) {
    const to = from ? neighbour(drawing, from, key) : drawing.shapes[1];
    if (to) {
      app.pick(placeOf(to.node));
      app.camera.show(to, drawing);
    }
  } else if (key === "Enter" || key === " ") {
    if (from?.node.scope) app.toggle(from.node);
  } else if (key === "Escape") {
    if (app.focus.peek()) app.focus.value = undefined;
    else app.pick(undefined);
  } else if (key === "f") app.fit();
  else if (key === "+" || key === "=" || key === "-")
    app.camera.moveBy(0, 0, key === "-" ? 0.8 : 1.25);
  else return false;
  return true;
}

function Legend({ paint: { overlay, legend } }: { paint: Paint }) {
  return (
    <div class="legend">
      <b>{overlay.name}</b>
      {legend.map(([fill, text]) => (
        <div key={text}>
          <svg width="18" height="12" aria-hidden="true">
            <rect x="0.5" y="0.5" width="17" height="11" rx="3" style={{ fill }} />
          </svg>
          {text}
        </div>
      ))}
      {overlay.note && <span class="muted">{overlay.note}</span>}
    </div>
  );
}
