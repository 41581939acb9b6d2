/** Beside the hovered or pinned cell: its index, its exact value, its tokens and its group. */

import { short } from "./colours";
import type { Model } from "./model";

const GAP = 10;

export function Reading({ model }: { model: Model }) {
  const [reading, geometry] = [model.reading.value, model.geometry.value];
  if (!reading || !geometry) return null;
  const { index, bounds, exact } = reading;
  const [across, down] = geometry.placeOf(index);
  const [x, y] = [geometry.x.pixel(...across), geometry.y.pixel(...down)];
  if (x < 0 || y < 0 || x > geometry.width || y > geometry.height) return null;

  const { left, top } = model.margin.value;
  const above = y > geometry.height / 2;
  const clear = (geometry.y.scale / 2 + GAP) * (above ? -1 : 1);
  // Shifted by the same fraction of its own width, it stays within the picture at both edges.
  const along = `${(100 * (x + left)) / (geometry.width + left)}%`;
  const style = {
    left: along,
    top: `${top + y + clear}px`,
    translate: `-${along} ${above ? "-100%" : 0}`,
  };
  const pooled = geometry.x.step > 1 || geometry.y.step > 1;
  const place = index.map((at, axis) => (geometry.slicing.roles[axis] === "rgb" ? ":" : at));
  const tokens = index.flatMap((at, axis) => model.token(axis, at, index) ?? []);
  return (
    <div class="array-reading" role="status" style={style}>
      <code class="array-index">[{place.join(", ")}]</code>{" "}
      {exact === undefined ? (
        <code class="muted">{!pooled && bounds ? `≈ ${short(bounds[1])}` : "…"}</code>
      ) : (
        <code class="array-value">{exact}</code>
      )}
      {tokens.length > 0 && <div>{tokens.join(" → ")}</div>}
      {pooled && bounds && (
        <div class="muted">its group spans {bounds.map((bound) => short(bound)).join(" to ")}</div>
      )}
    </div>
  );
}
