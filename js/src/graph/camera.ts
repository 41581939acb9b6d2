/** What part of the picture is on screen. It is kept as a centre, so it holds on any screen. */

import { computed, effect, signal } from "@preact/signals";
import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import type { Rect } from "./layout";

const [MIN_ZOOM, MAX_ZOOM] = [0.01, 3];
// Text reads well at the first. Down to the second, seeing the whole is worth the squint.
const [READABLE_ZOOM, LEGIBLE_ZOOM] = [0.85, 0.64];
const MARGIN = 12;
// About two rows.
const CONTEXT = 110;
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

  /**
   * Connects the gestures on `surface` to the transform of `layer`. Returns the undoing. What is
   * `selected` stays on screen when the surface shrinks.
   */
  attach(surface: HTMLElement, layer: HTMLElement, selected: () => Rect | undefined): () => void {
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
      const rect = selected();
      const wasSeen = rect && contains(this.window.peek(), rect);
      this.size.value = { width: surface.clientWidth, height: surface.clientHeight };
      if (wasSeen && !contains(this.window.peek(), rect)) this.follow(rect);
      for (const move of this.waiting.splice(0)) move();
    });
    observer.observe(surface);
    const stop = effect(() => {
      const { x, y } = this.window.value;
      const k = this.centre.value.zoom;
      // Only a change of scale paints the picture again. Panning slides what is already painted.
      layer.style.transform = `translate(${Math.round(-x * k)}px,${Math.round(-y * k)}px)`;
      (layer.firstElementChild as HTMLElement).style.scale = `${k}`;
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

  /** Shows all of the picture; or, given its `first` node, as much from there as can be read. */
  fit(whole: Rect, first?: Rect): void {
    this.whenSized((width, height) => {
      const all = Math.min(1.1, (width - MARGIN) / whole.width, (height - MARGIN) / whole.height);
      const zoom = first && all < LEGIBLE_ZOOM ? READABLE_ZOOM : all;
      const middle = first && zoom * whole.width > width ? first : whole;
      const y = Math.min(whole.height, (height - MARGIN) / zoom) / 2;
      this.moveTo({ x: middle.x + middle.width / 2, y, zoom });
    });
  }

  /** Centres on `rect` at a readable size, unless it and its neighbours can be read as they are. */
  show(rect: Rect & { parent?: Rect }, whole: Rect): void {
    this.whenSized((width, height) => {
      const now = this.centre.peek().zoom;
      const top = Math.max(rect.y - CONTEXT, MARGIN);
      const bottom = Math.min(rect.y + rect.height + CONTEXT, whole.height - MARGIN);
      const around = { ...rect, y: top, height: bottom - top };
      if (now >= LEGIBLE_ZOOM && contains(this.window.peek(), around)) return;
      const zoom = Math.max(now, READABLE_ZOOM);
      const half = height / zoom / 2;
      const y = rect.y + Math.min(rect.height / 2, 0.8 * half);
      // The box around it is worth seeing whole, if it fits.
      const framed = rect.parent && rect.parent.width * zoom < width ? rect.parent : rect;
      const within = Math.max(half, Math.min(y, whole.height - half));
      this.moveTo({ x: framed.x + framed.width / 2, y: within, zoom });
    });
  }

  /** Moves as little as brings `rect` on screen, or its top if it is too large to read whole. */
  follow(rect: Rect): void {
    this.whenSized((width, height) => {
      const now = this.centre.peek();
      const fits = Math.min((width - 2 * MARGIN) / rect.width, (height - 2 * MARGIN) / rect.height);
      const zoom = Math.min(now.zoom, Math.max(fits, LEGIBLE_ZOOM));
      // How far the centre of the screen may lie from that of the rect, along one side.
      const slack = (screen: number, size: number) => (screen / 2 - MARGIN) / zoom - size / 2;
      const near = (at: number, middle: number, by: number) =>
        Math.max(middle - by, Math.min(at, middle + by));
      const [across, down] = [slack(width, rect.width), slack(height, rect.height)];
      const [x, y] = [rect.x + rect.width / 2, rect.y + rect.height / 2];
      this.moveTo({
        x: near(now.x, x, Math.max(across, 0)),
        y: down < 0 ? y + down : near(now.y, y, down),
        zoom,
      });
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
