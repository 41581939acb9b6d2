/** The faults and findings of a run, as flags at their steps. One with a trace is a button. */

import type { Mark } from "../generated/questions/watch/view/chart";
import { stepText } from "./bins";
import type { Axis } from "./drawing";
import { LETTER } from "./heatmap";

// A mark for which these lines have no room is still drawn in the plots, and read by hover.
const [LINES, LINE_HEIGHT] = [6, 20];

interface Props {
  marks: Mark[];
  axis: Axis;
  onOpen(mark: Mark): void;
}

export function Flags({ marks, axis, onOpen }: Props) {
  const lines: [number, number][][] = Array.from({ length: LINES }, () => []);
  const flags = marks.flatMap((mark) => {
    if (!mark.label) return [];
    const words = `${mark.label} at ${stepText(mark.step)}${mark.opens ? " ›" : ""}`;
    const [x, width] = [Math.round(axis.x(mark.step)), words.length * LETTER + 8];
    const left = x + width > axis.right ? x - width + 1 : x;
    const line = lines.findIndex((taken) =>
      taken.every(([from, to]) => left + width + 2 < from || to + 2 < left),
    );
    return lines[line]?.push([left, left + width]) ? { mark, words, x, left, width, line } : [];
  });
  const height = LINE_HEIGHT * lines.filter((taken) => taken.length).length;
  return (
    <div class="flags" style={`height:${height}px`}>
      {flags.map(({ mark, words, x, left, width, line }) => [
        <i class={mark.kind} style={`left:${x}px;height:${line * LINE_HEIGHT + 2}px`} />,
        <button
          type="button"
          class={mark.kind}
          title={`${mark.text}. ${mark.opens ? "Open its trace." : "It has no trace."}`}
          disabled={!mark.opens}
          style={`left:${left}px;width:${width}px;bottom:${line * LINE_HEIGHT + 2}px`}
          onClick={() => onOpen(mark)}
        >
          {words}
        </button>,
      ])}
    </div>
  );
}
