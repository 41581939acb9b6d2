/** One drawing of a run's chart, with the marks over it, and with hover, click and zoom. */

import { type Signal, useSignal } from "@preact/signals";
import type { Mark } from "../generated/questions/watch/view/chart";
import type { Click } from "../generated/questions/watch/view/widget";
import { type Range, roundValues, stepsText, stepText } from "./bins";
import type { Axis, Drawing } from "./drawing";

// In pixels: how near the pointer must come to a mark, and how far it must move to be a drag.
const NEAR = 4;

interface Props {
  name: string;
  drawing: Drawing;
  axis: Axis;
  marks: Mark[];
  /** What a bin of several steps holds. */
  summary: string;
  /** Where the pointer is, and where a drag began, which all panels show. */
  pointerX: Signal<number | undefined>;
  dragX: Signal<number | undefined>;
  hasSteps?: boolean;
  onZoom(range?: Range): void;
  onOpen?(click: Click): void;
}

export function Panel(props: Props) {
  const { name, drawing, axis, marks, pointerX, dragX, hasSteps, onZoom, onOpen } = props;
  const pointerY = useSignal<number | undefined>(undefined);
  const { height } = drawing;
  const [x, y, from] = [pointerX.value, pointerY.value, dragX.value];
  const isDrag = x !== undefined && from !== undefined && Math.abs(x - from) > NEAR;
  const inside = (x: number) => Math.min(axis.right, Math.max(axis.left, x));

  const under = (x: number, y: number) => {
    const reading = drawing.read(x, y);
    const { bin, layer } = reading;
    const distance = (mark: Mark) => Math.abs(axis.x(mark.step) - x);
    const isMarked = (mark: Mark) =>
      layer === undefined ? distance(mark) <= NEAR : bin?.first === mark.step;
    const near = marks.filter(isMarked).sort((a, b) => distance(a) - distance(b));
    const mark = near.find(({ opens }) => opens);
    const steps: Range | undefined =
      layer === undefined ? mark && [mark.step, mark.step] : bin && [bin.first, bin.last];
    const click = mark || layer !== undefined ? { trace: mark?.opens, layer, steps } : undefined;
    return x < axis.left && layer === undefined ? undefined : { ...reading, near, click };
  };
  const found = x === undefined || y === undefined || isDrag ? undefined : under(x, y);
  const follow = (event: PointerEvent) => {
    const box = (event.currentTarget as Element).getBoundingClientRect();
    const at = [event.clientX - box.left, event.clientY - box.top] as const;
    [pointerX.value, pointerY.value] = at;
    return at;
  };
  const release = (event: PointerEvent) => {
    const [[x, y], from] = [follow(event), dragX.value];
    dragX.value = undefined;
    if (from === undefined) return;
    const click = under(x, y)?.click;
    if (Math.abs(x - from) > NEAR)
      onZoom([axis.step(Math.min(x, from)), axis.step(Math.max(x, from))]);
    else if (click) onOpen?.(click);
  };
  const leave = () => {
    pointerX.value = pointerY.value = dragX.value = undefined;
  };

  const ticks = roundValues(...axis.range, (axis.right - axis.left) / 70, 1);
  const lines = (kind: Mark["kind"], from: number) =>
    marks.flatMap((it) =>
      it.kind === kind ? `M${Math.round(axis.x(it.step)) + 0.5} ${from}V${height}` : [],
    );
  const { bin } = found ?? {};
  return (
    <div class="panel">
      <svg
        role="img"
        aria-label={name}
        class={onOpen && found?.click ? "opens" : ""}
        height={height + (hasSteps ? 20 : 0)}
        onPointerDown={(event) => {
          if (event.button) return;
          event.currentTarget.setPointerCapture(event.pointerId);
          dragX.value = follow(event)[0];
        }}
        onPointerMove={follow}
        onPointerUp={release}
        onPointerLeave={leave}
        onDblClick={() => onZoom()}
      >
        <path class="grid" d={ticks.map((step) => `M${axis.x(step)} 0V${height}`).join("")} />
        {drawing.picture}
        {name === "loss" && <path class="skipped" d={lines("skipped", height - 10).join("")} />}
        <path class="finding" d={lines("finding", 0).join("")} />
        <path class="fault" d={lines("fault", 0).join("")} />
        {hasSteps && (
          <g transform={`translate(0 ${height + 11})`}>
            <text class="label" x={axis.left - 24}>
              step
            </text>
            {ticks.map((step) => (
              <text key={step} class="tick" x={axis.x(step)}>
                {stepText(step)}
              </text>
            ))}
          </g>
        )}
        {isDrag ? (
          <path class="chosen" d={`M${inside(from)} 0H${inside(x)}V${height}H${inside(from)}z`} />
        ) : (
          x !== undefined && x === inside(x) && <path class="outline" d={`M${x} 0V${height}`} />
        )}
        {found?.highlight}
      </svg>
      {found && x !== undefined && (bin || found.layer !== undefined || found.near[0]) && (
        <output
          style={`top:${y}px;${x > axis.right / 2 ? `right:calc(100% - ${x}px)` : `left:${x}px`}`}
        >
          {bin && (
            <b>
              {bin.first < bin.last && `${props.summary} of `}
              {stepsText(bin.first, bin.last)}
              {!found.lines.length && ": not measured"}
            </b>
          )}
          {found.lines.map(({ colour, name, value }) => (
            <div key={name}>
              {colour && <i style={{ background: colour }} />}
              {name}
              {value && `: ${value}`}
            </div>
          ))}
          {found.near.slice(0, 3).map((mark) => (
            <div key={mark}>
              <b>Step {stepText(mark.step)}:</b> {mark.text}
            </div>
          ))}
        </output>
      )}
    </div>
  );
}
