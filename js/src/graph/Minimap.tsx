/** The whole picture in small, with the part that is on screen. It hides when that is all of it. */

import { effect } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { type Camera, contains } from "./camera";
import type { Drawing } from "./drawing";

const MAP = { width: 84, height: 130 };

export function Minimap({ camera, drawing }: { camera: Camera; drawing: Drawing }) {
  const map = useRef<HTMLDivElement>(null);
  // A very tall picture is squeezed, since at its true proportions it would be a line.
  const scaleY = Math.min(MAP.height / drawing.height, MAP.width / drawing.width);
  const scaleX = Math.max(scaleY, 36 / drawing.width);
  const drag = (event: PointerEvent) => {
    if (!event.buttons) return;
    const { left, top } = (event.currentTarget as Element).getBoundingClientRect();
    const [x, y] = [(event.clientX - left) / scaleX, (event.clientY - top) / scaleY];
    camera.moveTo({ ...camera.centre.peek(), x, y });
  };
  // This follows the camera by itself, so that panning renders and paints nothing again.
  useLayoutEffect(
    () =>
      effect(() => {
        const view = camera.window.value;
        map.current?.toggleAttribute("hidden", contains(view, drawing, -16));
        Object.assign(map.current?.querySelector("i")?.style ?? {}, {
          transform: `translate(${view.x * scaleX}px,${view.y * scaleY}px)`,
          width: `${view.width * scaleX}px`,
          height: `${view.height * scaleY}px`,
        });
      }),
    [camera, drawing],
  );
  return (
    <div class="minimap" ref={map}>
      <i />
      <svg
        width={drawing.width * scaleX}
        height={drawing.height * scaleY}
        aria-label="Minimap"
        onPointerDown={drag}
        onPointerMove={drag}
      >
        <g transform={`scale(${scaleX || 1},${scaleY || 1})`}>
          {drawing.shapes.slice(1).map(({ node, x, y, width, height, inner }) => (
            <rect
              key={node.scope || node.start}
              class={inner ? "open" : node.health}
              {...{ x, y, width, height }}
            />
          ))}
        </g>
      </svg>
    </div>
  );
}
