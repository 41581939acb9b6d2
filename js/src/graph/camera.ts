/** What part of the picture is on screen. It is kept as a centre, so it holds on any screen. */

import { computed, effect, signal } from "@preact/signals";
import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import type { Rect } from "./layout";

const [MIN_ZOOM, MAX_ZOOM] = [0.01, 3];
const READABLE_ZOOM = 0.72;
const MARGIN = 12;
const limited = (zoom: number) => Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, zoom));

export interface Centre {
  x: number;
  y: number;
  zoom: number;
}

export class Camera {
  readonly centre = signal<Centre>({ x: 0, y: 0, zoom: 1 });
  readonly size = signal({ width: 0, height: 0 });
  /** The part of the picture that is on screen. */
  readonly window = computed((): Rect => {
    const { x, y, zoom } = this.centre.value;
    const [width, height] = [this.size.value.width / zoom, this.size.value.height / zoom];
    return { x: x - width / 2, y: y - height / 2, width, height };
  });
  /** Whether the wheel zooms. It does after a click, so that scrolling past is never trapped. */
  readonly engaged = signal(false);
  // Outputs are rendered before they are in the page, so a move may have to wait for a size.
  private waiting: (() => void)[] = [];

  /** Connects the gestures on `surface` to the transform of `layer`. Returns the undoing. */
  attach(surface: HTMLElement, layer: HTMLElement): () => void {
    const gestures = zoom<HTMLElement, unknown>()
      .scaleExtent([MIN_ZOOM, MAX_ZOOM])
      .clickDistance(4)
      // A pinch arrives as a wheel event with the control key.
      .filter((event) =>
        event.type === "wheel" ? event.ctrlKey || this.engaged.peek() : !event.button,
      )
      .on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
        const { width, height } = this.size.peek();
        const [x, y] = transform.invert([width / 2, height / 2]);
        if (sourceEvent) this.centre.value = { x, y, zoom: transform.k };
      });
    select(surface).call(gestures).on("dblclick.zoom", null);
    const observer = new ResizeObserver(() => {
      if (!surface.clientWidth) return;
      this.size.value = { width: surface.clientWidth, height: surface.clientHeight };
      for (const move of this.waiting.splice(0)) move();
    });
    observer.observe(surface);
    const stop = effect(() => {
      const { x, y } = this.window.value;
      const k = this.centre.value.zoom;
      layer.style.transform = `translate(${Math.round(-x * k)}px,${Math.round(-y * k)}px) scale(${k})`;
      const known = zoomTransform(surface);
      if (Math.hypot(known.x + x * k, known.y + y * k, known.k - k) > 1e-6) {
        gestures.transform(select(surface), zoomIdentity.scale(k).translate(-x, -y));
      }
    });
    return () => {
      stop();
      observer.disconnect();
    };
  }

  /** Goes there, whatever move was waiting. */
  moveTo(centre: Centre): void {
    this.waiting = [];
    this.centre.value = { ...centre, zoom: limited(centre.zoom) };
  }

  moveBy(dx: number, dy: number, factor = 1): void {
    const { x, y, zoom } = this.centre.peek();
    this.centre.value = { x: x + dx, y: y + dy, zoom: limited(zoom * factor) };
  }

  /** Shows all of `rect`; or with `readable`, as much of its top as can still be read. */
  fit(rect: Rect, readable = false): void {
    this.whenSized((width, height) => {
      const whole = Math.min(1.1, (width - MARGIN) / rect.width, (height - MARGIN) / rect.height);
      const zoom = readable ? Math.max(whole, READABLE_ZOOM) : whole;
      const y = rect.y + Math.min(rect.height, (height - MARGIN) / zoom) / 2;
      this.moveTo({ x: rect.x + rect.width / 2, y, zoom });
    });
  }

  /** Centres on `rect` at a readable size, unless it can be read where it is. */
  show(rect: Rect & { parent?: Rect }): void {
    this.whenSized((width, height) => {
      const zoom = Math.max(this.centre.peek().zoom, READABLE_ZOOM);
      if (zoom === this.centre.peek().zoom && contains(this.window.peek(), rect, MARGIN)) return;
      const y = rect.y + Math.min(rect.height, (0.8 * height) / zoom) / 2;
      // The box around it is worth seeing whole, if it fits.
      const framed = rect.parent && rect.parent.width * zoom < width ? rect.parent : rect;
      this.moveTo({ x: framed.x + framed.width / 2, y, zoom });
    });
  }

  private whenSized(move: (width: number, height: number) => void): void {
    const { width, height } = this.size.peek();
    if (width) move(width, height);
    else this.waiting.push(() => this.whenSized(move));
  }
}

export function contains(outer: Rect, inner: Rect, margin = 0): boolean {
  return (
    inner.x - margin >= outer.x &&
    inner.y - margin >= outer.y &&
    inner.x + inner.width + margin <= outer.x + outer.width &&
    inner.y + inner.height + margin <= outer.y + outer.height
  );
}
