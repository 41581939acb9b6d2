/** The chart of a run: its losses, one more plot, and a heatmap of layers, on one axis of steps. */

import { type Signal, useSignal } from "@preact/signals";
import { useMemo, useRef } from "preact/hooks";
import type { Chart, Plot } from "../generated/questions/watch/view/chart";
import type { Answer, Click } from "../generated/questions/watch/view/widget";
import { type Range, stepsText } from "./bins";
import { drawCurves } from "./curves";
import { AMBER, axisOf } from "./drawing";
import { Flags } from "./Flags";
import { ColourScale, drawHeatmap, LETTER, nameOf } from "./heatmap";
import { Panel } from "./Panel";

export interface Props {
  chart: Chart;
  width: number;
  /** What the graph shows, or why the latest click has not opened it. */
  answer?: Answer;
  onOpen?(click: Click): void;
}

export function RunChart({ chart, width, answer, onOpen }: Props) {
  const [plotName, mapName] = [useSignal(""), useSignal("")];
  const zoom = useSignal<Range | undefined>(undefined);
  const wantsLog = useSignal<boolean | undefined>(undefined);
  const pointerX = useSignal<number | undefined>(undefined);
  const dragX = useSignal<number | undefined>(undefined);
  const status = useRef<HTMLParagraphElement>(null);
  const plot = chosen(chart.plots, plotName.value || chart.shown_plot);
  const map = chosen(chart.heatmaps, mapName.value || chart.shown_heatmap);

  const { axis, loss, lower, cells } = useMemo(() => {
    const last = Math.max((chart.edges.at(-1) ?? 1) - 1, ...chart.marks.map(({ step }) => step));
    const letters = chart.heatmaps.flatMap(({ layers }) => layers.map((it) => nameOf(it).length));
    const left = Math.max(64, Math.min(Math.max(...letters) * LETTER + 16, width * 0.3));
    const axis = axisOf(zoom.value ?? [0, last], Math.round(left), Math.max(width - 16, 128));
    return {
      axis,
      loss: drawCurves(chart, chart.loss, axis, wantsLog.value),
      lower: plot && drawCurves(chart, plot, axis),
      cells: map && drawHeatmap(map, axis, chart.peaks_only),
    };
  }, [chart, width, zoom.value, wantsLog.value, plot, map]);

  const open = (click: Click) => {
    onOpen?.(click);
    status.current?.scrollIntoView({ block: "nearest", behavior: "smooth" });
  };
  const shared = {
    axis,
    marks: chart.marks.filter(({ step }) => step >= axis.range[0] && step <= axis.range[1]),
    summary: chart.peaks_only ? "peak" : "mean",
    pointerX,
    dragX,
    onOpen: onOpen && open,
    onZoom(range?: Range) {
      zoom.value = range;
    },
  };
  const steps = `${loss.binWidth.toLocaleString("en")} steps`;
  const points = chart.peaks_only
    ? `A point is the peak of ${steps}, since this file has no means.`
    : `A point is the mean of ${steps}, and the band their range.`;
  return (
    <div class="run">
      <header>
        <Legend plot={chart.loss} />
        {chart.marks.some(({ kind }) => kind === "skipped") && (
          <span class="key">
            <i class="upright" style={{ background: AMBER }} />
            skipped batch
          </span>
        )}
        <span class="end">
          {zoom.value && (
            <button type="button" onClick={() => shared.onZoom()}>
              show all steps
            </button>
          )}
          {loss.isLog !== undefined && (
            <button
              type="button"
              aria-pressed={loss.isLog}
              onClick={() => {
                wantsLog.value = !loss.isLog;
              }}
            >
              log scale
            </button>
          )}
        </span>
      </header>
      <Flags
        {...shared}
        onOpen={({ opens, step }) => open({ trace: opens, steps: [step, step] })}
      />
      <Panel {...shared} name="loss" drawing={loss} hasSteps />
      {plot && lower && (
        <>
          <header>
            <Choices among={chart.plots} shown={plot} choice={plotName} />
            {plot.series.length > 1 && <Legend plot={plot} />}
          </header>
          <Panel {...shared} name={plot.name} drawing={lower} />
        </>
      )}
      {map && cells && (
        <>
          <header>
            <Choices among={chart.heatmaps} shown={map} choice={mapName} />
            <span class="end">
              <ColourScale span={map.span} />
            </span>
          </header>
          <Panel {...shared} name="layers" drawing={cells} hasSteps />
        </>
      )}
      <p class="hint">
        {loss.binWidth > 1 && points} {map?.remark} Drag to zoom.{" "}
        {onOpen && map && "A click on a layer opens it in the graph."}
      </p>
      <p role="status" ref={status}>
        {answer?.clicked && <Disclaimer clicked={answer.clicked} step={answer.step ?? -1} />}
        {answer?.text}
      </p>
    </div>
  );
}

/** Few steps have a trace, so the graph is seldom of the step that was clicked. */
function Disclaimer({ clicked: [first, last], step }: { clicked: Range; step: number }) {
  return step >= first && step <= last ? null : <b>This is not {stepsText(first, last)}. </b>;
}

const chosen = <T extends { name: string }>(among: T[], wanted: string) =>
  among.find(({ name }) => name === wanted) ?? among[0];

function Choices(props: { among: { name: string }[]; shown: object; choice: Signal<string> }) {
  return props.among.map((each) => (
    <button
      type="button"
      key={each.name}
      aria-pressed={each === props.shown}
      onClick={() => {
        props.choice.value = each.name;
      }}
    >
      {each.name}
    </button>
  ));
}

function Legend({ plot }: { plot: Plot }) {
  return (
    <>
      {plot.series.map(({ label, colour }) => (
        <span class="key" key={label}>
          <i style={{ background: colour }} />
          {label}
        </span>
      ))}
      {plot.left_out > 0 && <span class="key">and {plot.left_out} more, not drawn</span>}
    </>
  );
}
