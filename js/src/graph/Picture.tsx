/** The graph as SVG: open boxes at the back, then wires, then the nodes that are closed. */

// biome-ignore-all lint/a11y/noStaticElementInteractions: the surface around has keys for all this.

import type { Paint } from "../app/overlays";
import type { App } from "../app/state";
import type { Node } from "../generated/graph/schema";
import { type Drawing, placeOf, type Shape } from "./drawing";
import type { Link } from "./links";
import { clip, HEADER, TOGGLE, titleOf } from "./measure";

interface Props {
  app: App;
  shape: Shape;
  paint?: Paint;
}

const classes = (...names: unknown[]) => names.filter(Boolean).join(" ");

export function Picture({ app, drawing, paint }: { app: App; drawing: Drawing; paint?: Paint }) {
  const open = drawing.shapes.filter(({ inner }) => inner);
  const closed = drawing.shapes.filter(({ inner, depth }) => !inner && depth);
  const view = (shape: Shape) => (
    <NodeView key={shape.node.scope || shape.node.start} {...{ app, shape, paint }} />
  );
  return (
    <svg class="picture" width={drawing.width} height={drawing.height} aria-label="Dataflow graph">
      <defs>
        <pattern id="unknown" width="6" height="6" patternUnits="userSpaceOnUse">
          <path class="hatch-ground" d="M0,0H6V6H0Z" />
          <path class="hatch" d="M0,6L6,0" />
        </pattern>
      </defs>
      {open.slice(1).map(view)}
      {open.map((shape) => (
        <Wires key={shape.node.scope} app={app} shape={shape} />
      ))}
      {closed.map(view)}
    </svg>
  );
}

function roleOf(node: Node): string {
  if (node.kind !== "op") return node.kind;
  return node.params ? "learned" : node.module ? "layer" : node.plumbing ? "plumbing" : "op";
}

/** An op's function, and then the counters that tell it from the others, which recede. */
function Title({ node }: { node: Node }) {
  const title = titleOf(node);
  const at = node.title === node.key && !node.scope ? title.search(/(_\d+){1,2}(:\d+)?$/) : -1;
  if (at < 1) return <>{title}</>;
  return (
    <>
      {title.slice(0, at)}
      <tspan class="counters">{title.slice(at)}</tspan>
    </>
  );
}

// The node whose body took the last click. A click on an arrow moves the picture, so the second
// half of a double click there may land on anything, and must not toggle it.
let clicked: Node | undefined;

function NodeView({ app, shape, paint }: Props) {
  const { node, x, y, width, height, inner, depth } = shape;
  const painted = inner ? undefined : paint?.of(node);
  const focus = app.focus.value;
  const badge = app.plugins.flatMap((plugin) => plugin.badge?.(node) ?? []).join(" ");
  const radius = node.kind === "input" || node.kind === "output" ? height / 2 : inner ? 10 : 7;
  const onToggle = (event: MouseEvent) => {
    event.stopPropagation();
    if (event.detail > 1) return;
    clicked = undefined;
    app.toggle(node);
  };
  const onClick = (event: MouseEvent) => {
    event.stopPropagation();
    if (event.detail < 2) {
      clicked = node;
      app.pick(placeOf(node));
    } else if (event.detail === 2 && clicked === node && node.scope) app.toggle(node);
  };
  const subtitle = painted && node.subtitle ? painted.text : clip(node.subtitle);
  const body = (
    <g
      data-label={node.key}
      transform={`translate(${x},${y})`}
      onClick={onClick}
      class={classes(
        "node",
        roleOf(node),
        inner ? classes("open", depth % 2 === 0 && "even") : node.health,
        painted && "painted",
        shape === app.selectedShape.value && "selected",
        focus && !focus.ops.has(node.start, node.stop) && "dim",
      )}
    >
      <title>
        {[node.module, node.key, node.subtitle, painted?.text].filter(Boolean).join("\n")}
      </title>
      {node.kind === "fold" && !inner && (
        <rect class="stack" x={5} y={4} width={width} height={height - 8} rx={radius} />
      )}
      <rect
        class="body"
        width={width}
        height={height}
        rx={radius}
        style={{ fill: painted?.fill }}
      />
      {inner ? (
        <text class="title" x={TOGGLE + 2} y={HEADER / 2 + 4}>
          {titleOf(node)}
          <tspan class="subtitle" dx={7}>
            {subtitle}
          </tspan>
        </text>
      ) : (
        <text class="title" x={width / 2} y={16}>
          <Title node={node} />
          <tspan class="subtitle" x={width / 2} dy={14}>
            {subtitle}
          </tspan>
        </text>
      )}
      {shape.asides?.map(({ text, x, y, left }) => (
        <text key={x} class={classes("aside", left && "left")} x={x} y={y + 3.5}>
          {text}
        </text>
      ))}
      {node.scope && (
        <g class="toggle" onClick={onToggle}>
          <title>{inner ? "Close" : "Open"}</title>
          <rect width={TOGGLE} height={inner ? HEADER : height} />
          <path d={inner ? "M9,12l4,4l4,-4" : `M10,${height / 2 - 4}l4,4l-4,4`} />
        </g>
      )}
      {badge && (
        <g class="badge" transform={`translate(${width - 4},0)`}>
          <rect
            x={-6 - badge.length * 3.2}
            y={-8}
            width={12 + badge.length * 6.4}
            height={15}
            rx={7.5}
          />
          <text y={3}>{badge}</text>
        </g>
      )}
    </g>
  );
  return node.module ? <g data-label={node.module}>{body}</g> : body;
}

function Wires({ app, shape }: Props) {
  const { x, y, inner } = shape;
  if (!inner) return null;
  const [focus, chosen, selected] = [app.focus.value, app.edge.value, app.selection.value];
  const at = (position: number) => inner.placed.find((each) => each.position === position);
  const covers = (range: { start: number; stop: number } | undefined, op: number) =>
    !!range && range.start <= op && op < range.stop;

  function isLit({ edge, sent, to }: Link): boolean {
    const target = at(to)?.node;
    if (chosen) {
      const arrives = target ? covers(target, chosen.to) : !covers(shape.node, chosen.to);
      return arrives && edge.ops.includes(chosen.from);
    }
    // The wires that cross the selection's border.
    return sent.some((op) => covers(selected, op) !== covers(selected, edge.consumer));
  }
  function isDim({ edge, to }: Link): boolean {
    const { start, stop } = at(to)?.node ?? { start: shape.node.stop, stop: Infinity };
    return !!focus && !(edge.ops.some((op) => focus.ops.has(op)) && focus.ops.has(start, stop));
  }
  const wire = (link: Link) => ({
    class: classes("wire", link.edge.state, isLit(link) && "lit", isDim(link) && "dim"),
    "data-edge": `${link.edge.ops[0]}-${link.edge.consumer}`,
    async onClick(event: Event) {
      event.stopPropagation();
      const [from = 0] = link.edge.ops;
      const place = await app.find(from).catch(app.report);
      if (place) app.pick(place, { from, to: link.edge.consumer });
    },
  });
  const wires = inner.wires.filter(({ link }) => focus?.mode !== "only" || !isDim(link));
  const ends = (link: Link) =>
    [link.from, link.to].map((position) => at(position)?.node.title ?? link.outside).join(" → ");

  return (
    <g transform={`translate(${x},${y})`}>
      {wires.map(({ link, path, tip, whole }, index) => (
        <g key={index} {...wire(link)}>
          <title>{`${link.label}, ${ends(link)}`}</title>
          {whole && isLit(link) && <path class="line far" d={whole} />}
          <path class="reach" d={path} />
          <path class="line" d={path} />
          {tip && <path class="tip" d={`M${tip}l-3.5,-6h7z`} />}
        </g>
      ))}
      {wires.map(
        ({ link, label }, index) =>
          label && (
            <text
              key={`label${index}`}
              x={label[0]}
              y={label[1]}
              class={classes("shape", isDim(link) && "dim")}
            >
              {link.label}
            </text>
          ),
      )}
    </g>
  );
}
