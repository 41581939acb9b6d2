/** Shows one tensor of any rank and size, asking its source only for what is on screen. */

import { useSignal } from "@preact/signals";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { ShownValue } from "../app/feature";
import { nonfiniteText } from "../app/format";
import type { App } from "../app/state";
import type { ArrayInfo, Aspect, Preview } from "../generated/explorer/array_schema";
import { Copy } from "../inspector/parts";
import { Roles, Sliders } from "./Axes";
import css from "./array.css";
import { short } from "./colours";
import { FIT } from "./geometry";
import { Heatmap, MAX_HEIGHT } from "./Heatmap";
import type { Model } from "./model";
import { openValue } from "./opening";
import { Summary } from "./Summary";
import { PAGE, subscript } from "./slicing";

export const arrayCss: string = css;

const NAMES: Record<Aspect, string> = {
  value: "Value",
  phase: "Phase",
  initial: "Before the run",
  gradient: "Gradient",
  gradient_phase: "Gradient phase",
  attention: "Attention",
};

/** What takes the place of `.out` or `.value` in the expression. */
const MEMBERS: Partial<Record<Aspect, string>> = {
  initial: ".initial_value",
  gradient: ".grad",
  gradient_phase: ".grad",
  attention: ".attention_pattern()",
};

interface Props extends ShownValue {
  app: App;
  preview?: Preview;
  /** Takes the whole height of its parent. */
  fill?: boolean;
}

interface Opened {
  info?: ArrayInfo;
  model?: Model;
  error?: string;
}

export function ArrayViewer({ app, source, target, expression, preview, fill = false }: Props) {
  const [choices, dark, writes] = [app.arrayChoices, app.dark.value, app.synced("writes").value];
  const [opened, setOpened] = useState<Opened>();
  const [large, setLarge] = useState(false);
  const reloads = useSignal(0);
  const countAnyway = useRef(false);
  const element = useRef<HTMLDivElement>(null);
  const { kind, index } = target;

  useLayoutEffect(() => {
    const life = new AbortController();
    const room = { width: element.current?.clientWidth ?? 0, height: MAX_HEIGHT };
    const guess = preview && !large ? { ...preview, ...room } : undefined;
    const opening = { source, target, choices, guess, countAnyway: countAnyway.current };
    countAnyway.current = false;
    setOpened(undefined);
    openValue(opening, life.signal).then(
      setOpened,
      (error: Error) => life.signal.aborted || setOpened({ error: error.message }),
    );
    return () => life.abort();
  }, [source, kind, index, choices.aspect.value, choices.patches.value, writes, reloads.value]);

  // The top layer is the only way out of a notebook cell, which clips what it holds.
  useLayoutEffect(() => {
    if (large) element.current?.showPopover();
  }, [large]);

  const { info, model, error } = opened ?? {};
  useLayoutEffect(() => {
    if (model) model.dark.value = dark;
  }, [model, dark]);
  useLayoutEffect(
    () => model?.outdated.subscribe((outdated) => outdated && reloads.value++),
    [model],
  );
  const count = () => {
    countAnyway.current = true;
    reloads.value++;
  };

  const complex = info?.aspects.includes("phase");
  return (
    <section
      ref={element}
      class={`array-viewer ${fill || large ? "array-fill" : ""}`}
      aria-label="Tensor"
      popover={large ? "auto" : undefined}
      onToggle={(event) => event.newState === "closed" && setLarge(false)}
      onKeyDown={(event) => large && event.stopPropagation()}
    >
      <div class="array-row array-wrap array-bar">
        {info &&
          info.aspects.length > 1 &&
          info.aspects.map((name) => (
            <button
              key={name}
              type="button"
              aria-pressed={name === info.aspect}
              onClick={() => {
                choices.aspect.value = name;
              }}
            >
              {complex && name === "value" ? "Magnitude" : NAMES[name]}
            </button>
          ))}
        {model && (fill || large || model.info.aspects.length === 1) && (
          <code class="muted">
            {model.info.dtype}[{model.info.shape.join(", ")}]
          </code>
        )}
        {(model || large) && (
          <button type="button" class="array-end" onClick={() => setLarge(!large)}>
            {large ? "Close" : "Enlarge"}
          </button>
        )}
      </div>
      {!opened && <p class="muted">Loading…</p>}
      {error && <p class="error">{error}</p>}
      {info?.missing && <p class="muted array-missing">Nothing to show: {info.missing}.</p>}
      {model && (
        <div class="array-body" key={model}>
          <div class="array-picture">
            <Whole model={model} onCount={count} />
            <Sliders model={model} />
            <Notes model={model} />
            <Heatmap model={model} fill={fill || large} />
          </div>
          <div class="array-side">
            <Moves model={model} />
            <Roles model={model} onPatches={(axis) => choices.choosePatches(model.info, axis)} />
            <Summary model={model} />
            <Slice model={model} expression={expression} />
          </div>
        </div>
      )}
    </section>
  );
}

/** The non-finite cells of the whole tensor, so that a clean slice is not taken for all of it. */
function Whole({ model, onCount }: { model: Model; onCount(): void }) {
  const { nonfinite, dtype } = model.info;
  if (!/float|complex/.test(dtype)) return null;
  const found = nonfinite && nonfiniteText(nonfinite);
  const jump = () => model.jump(nonfinite?.nan ? "nan" : "nonfinite");
  return (
    <p class="array-whole muted">
      Whole tensor:{" "}
      {found === "" ? (
        "no NaN or infinity"
      ) : (
        <button type="button" class="link" onClick={found ? jump : onCount}>
          {found ?? "too large to check unasked. Count its NaN and infinities"}
        </button>
      )}
    </p>
  );
}

/** All that makes the picture differ from the tensor. */
function Notes({ model }: { model: Model }) {
  const { shape, roles } = model.slicing.value;
  const facets = model.geometry.value?.facets ?? [0, 0];
  const total = shape[roles.indexOf("grid")] ?? 0;
  const page = `shown ${facets[1] - facets[0]} of ${total}: ${facets[0]} to ${facets[1] - 1}`;
  const notes = [...model.info.notes, ...(total > PAGE ? [page] : [])];
  if (roles.includes("rgb") && model.scale.value.shared) {
    const [black, white] = model.scale.value.imageSpan;
    if (black < 0 || (white !== 1 && white !== 255))
      notes.push(`black is ${short(black)} and white is ${short(white)}`);
  }
  const { min, max } = model.summary.value?.stats ?? {};
  const largest = Math.max(max ?? Infinity, -(min ?? 0));
  if (largest < model.scale.value.limit) {
    notes.push(`pale, because the largest is ${short(largest)}, within the tolerance`);
  }
  const geometry = model.geometry.value;
  const group = [geometry?.y, geometry?.x].map((track) =>
    Math.min(track?.step ?? 1, track?.cells ?? 1),
  );
  const shows = roles.includes("rgb") ? "middle of each span" : "most extreme cell";
  const idle = group.some((size) => size > 1)
    ? `Pooled ${group.join(" × ")} to the ${shows}`
    : "Click, then scroll to zoom";
  const status = model.message.value || idle;
  return (
    <div>
      {notes.length > 0 && <p class="array-note">{notes.join(" · ")}</p>}
      {model.error.value && <p class="error">{model.error.value.message}</p>}
      <div class="array-row">
        <Ramp model={model} />
        <p class={`array-status ${model.message.value ? "" : "muted"}`}>{status}</p>
      </div>
    </div>
  );
}

/** What the colours stand for. Small multiples with ranges of their own say so in their titles. */
function Ramp({ model }: { model: Model }) {
  const scale = model.scale.value;
  if (!scale.limit || !scale.shared || model.slicing.value.roles.includes("rgb")) return null;
  const low = (model.summary.value?.stats.min ?? -1) < 0 ? -1 : 0;
  const stops = [0, 1, 2, 3, 4].map((nth) => `rgb(${scale.shade(low + (nth * (1 - low)) / 4)})`);
  return (
    <span class="array-row array-ramp">
      {short(low * scale.limit)}
      <i style={{ background: `linear-gradient(to right, ${stops})` }} />
      {short(scale.limit)}
      {scale.knee ? " (log)" : ""}
    </span>
  );
}

function Moves({ model }: { model: Model }) {
  const button = (text: string, title: string, onClick: () => unknown) => (
    <button type="button" title={title} onClick={onClick}>
      {text}
    </button>
  );
  return (
    <div class="array-row array-wrap">
      {button("−", "Zoom out", () => model.move(0.5))}
      {button("+", "Zoom in", () => model.move(2))}
      {button("Fit", "Show the whole slice", () => {
        model.camera.value = FIT;
      })}
      <span class="muted array-end">Go to</span>
      {button("min", "The least value of the tensor", () => model.jump("min"))}
      {button("max", "The greatest value of the tensor", () => model.jump("max"))}
      {button("non-finite", "The first NaN or infinity of the tensor", () =>
        model.jump("nonfinite"),
      )}
    </div>
  );
}

function Slice({ model, expression }: { model: Model; expression: string }) {
  const { aspect, accessor } = model.info;
  const geometry = model.geometry.value;
  const member = MEMBERS[aspect];
  const tensor = member ? expression.replace(/\.(out|value)$/, member) : expression;
  const cut = geometry ? subscript(geometry.slicing, geometry.onScreen()) : "";
  return (
    <div class="array-slice">
      <Copy text={`${tensor}${accessor}${cut}${aspect.endsWith("phase") ? ".angle()" : ""}`} />
    </div>
  );
}
