/** The canvas and its gestures. The wheel zooms only after a click, so the page scrolls past it. */

import { effect } from "@preact/signals";
import { pointer, select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity } from "d3-zoom";
import { useLayoutEffect, useRef } from "preact/hooks";
import { clamp, FIT } from "./geometry";
import type { Model } from "./model";
import { paint } from "./paint";
import { Reading } from "./Reading";

/** In the inspector the heatmap is as tall as its slice needs, up to this. */
export const MAX_HEIGHT = 320;
const ARROWS: Record<string, ["rows" | "columns", number]> = {
  ArrowUp: ["rows", -1],
  ArrowDown: ["rows", 1],
  ArrowLeft: ["columns", -1],
  ArrowRight: ["columns", 1],
};

export function Heatmap({ model, fill }: { model: Model; fill: boolean }) {
  const ref = useRef<HTMLCanvasElement>(null);
  const engaged = useRef(false);

  const point = (event: Event): [number, number] => {
    const [x, y] = pointer(event, ref.current);
    return [x - model.margin.value.left, y - model.margin.value.top];
  };
  const indexAt = (event: Event) => {
    const [x, y] = point(event);
    return x < 0 || y < 0 ? undefined : model.geometry.value?.indexAt(x, y);
  };

  useLayoutEffect(() => {
    const stage = ref.current?.parentElement as HTMLElement;
    const measure = () => {
      const [width, height] = [stage.clientWidth, fill ? stage.clientHeight : MAX_HEIGHT];
      const old = model.size.peek();
      if (width && (old?.width !== width || old.height !== height)) {
        model.size.value = { width, height };
      }
    };
    measure();
    // Measuring changes the stage's height, which an observer may not do within its own frame.
    const observer = new ResizeObserver(() => requestAnimationFrame(measure));
    observer.observe(stage);
    return () => observer.disconnect();
  }, [model, fill]);

  useLayoutEffect(() => {
    // d3 reads the gestures; only the change from one of its transforms to the next is used.
    let last = zoomIdentity;
    const gestures = zoom<HTMLCanvasElement, unknown>()
      .filter((event: WheelEvent) => {
        if (event.type !== "wheel") return event.type !== "dblclick" && !event.button;
        const spent = event.deltaY > 0 && model.camera.value.zoom <= 1;
        return event.ctrlKey || event.metaKey || (engaged.current && !spent);
      })
      .wheelDelta(({ deltaY, deltaMode, ctrlKey }: WheelEvent) =>
        clamp(-deltaY * (deltaMode ? 0.05 : ctrlKey ? 0.02 : 0.004), -1, 1),
      )
      .clickDistance(3)
      .on("start", () => {
        engaged.current = true;
      })
      .on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<HTMLCanvasElement, unknown>) => {
        const at = pointer(sourceEvent.touches?.[0] ?? sourceEvent, ref.current);
        const [x, y] = last.apply(transform.invert(at));
        const { left, top } = model.margin.value;
        model.move(transform.k / last.k, [x - left, y - top], [at[0] - x, at[1] - y]);
        last = transform;
      })
      .on("end", function () {
        // d3 keeps its transform on the element. Left to grow, it would lose its precision.
        last = zoomIdentity;
        select(this).property("__zoom", last);
      });
    select(ref.current as HTMLCanvasElement).call(gestures);
  }, [model]);

  /** Paints in the next frame, and gives the way to call that off. */
  function draw() {
    const [canvas, geometry, size] = [ref.current, model.geometry.value, model.size.value];
    if (!canvas || !geometry || !size) return;
    const { margin, scale, tiles, pinned, label, named } = model;
    const scene = { geometry, margin: margin.value, scale: scale.value, pinned: pinned.value };
    const { tiles: fresh, backdrop, complete } = tiles.value;
    const outliers = model.outliers.value;
    const height = Math.ceil(Math.min(size.height, geometry.y.total + scene.margin.top));
    const frame = requestAnimationFrame(() => {
      canvas.width = Math.round(size.width * devicePixelRatio);
      canvas.height = Math.round(height * devicePixelRatio);
      Object.assign(canvas.style, { width: `${size.width}px`, height: `${height}px` });
      const context = canvas.getContext("2d") as CanvasRenderingContext2D;
      context.scale(devicePixelRatio, devicePixelRatio);
      const ink = getComputedStyle(canvas).color;
      paint(context, { ...scene, tiles: fresh, backdrop, label, named, outliers }, ink);
      canvas.setAttribute("aria-busy", `${!complete}`);
    });
    return () => cancelAnimationFrame(frame);
  }
  // Not useSignalEffect, which would first let a frame go by.
  useLayoutEffect(() => effect(draw), [model]);

  const onKeyDown = (event: KeyboardEvent) => {
    const { shape, roles, index } = model.slicing.value;
    const arrow = ARROWS[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (arrow) {
      const next = (model.pinned.value ?? index).map((at, axis) =>
        roles[axis] === arrow[0] ? clamp(at + arrow[1], 0, (shape[axis] ?? 1) - 1) : at,
      );
      model.reveal(next, model.camera.value.zoom);
    } else if (event.key === "0") model.camera.value = FIT;
    else if ("+=-".includes(event.key)) model.move(event.key === "-" ? 0.5 : 2);
    else return;
    event.preventDefault();
    event.stopPropagation();
  };

  const needed = (model.geometry.value?.y.total ?? 0) + model.margin.value.top;
  return (
    <div class="array-stage" style={fill ? {} : { height: `${Math.min(needed, MAX_HEIGHT)}px` }}>
      <canvas
        ref={ref}
        tabIndex={0}
        aria-label="Heatmap. Arrow keys move between cells; plus and minus zoom."
        onKeyDown={onKeyDown}
        onPointerMove={(event) => {
          const index = event.buttons ? undefined : indexAt(event);
          if (`${index}` === `${model.hovered.value}`) return;
          model.hovered.value = index;
          model.message.value = "";
        }}
        onPointerLeave={() => {
          model.hovered.value = undefined;
          engaged.current = false;
        }}
        onClick={(event) => {
          const index = indexAt(event);
          model.pinned.value = `${index}` === `${model.pinned.value}` ? undefined : index;
          ref.current?.focus({ preventScroll: true });
        }}
        onDblClick={(event) => model.move(event.shiftKey ? 0.25 : 4, point(event))}
      />
      {!model.tiles.value.complete && !model.error.value && (
        <span class="array-waiting">Waiting for the kernel…</span>
      )}
      <Reading model={model} />
    </div>
  );
}
