/** The controls of the axes: what each is used for, and where those that are not drawn are cut. */

import { Fragment } from "preact";
import { clamp } from "./geometry";
import type { Model } from "./model";
import { assign, PAGE, type Role } from "./slicing";

const longAxes = ({ info }: Model) =>
  info.shape.flatMap((size, axis) =>
    size > 1 ? [{ axis, size, name: info.names[axis] || `axis ${axis}` }] : [],
  );

function Name({ name, size }: { name: string; size: number }) {
  return (
    <span class="muted">
      {name} <b>{size.toLocaleString("en")}</b>
    </span>
  );
}

export function Sliders({ model }: { model: Model }) {
  const slicing = model.slicing.value;
  const sliders = longAxes(model).map(({ axis, size, name }) => {
    const [role, at] = [slicing.roles[axis], slicing.index[axis] ?? 0];
    if (role !== "index" && !(role === "grid" && size > PAGE)) return null;
    const step = role === "grid" ? PAGE : 1;
    const position = {
      min: 0,
      max: size - 1,
      step,
      onInput: ({ currentTarget }: { currentTarget: HTMLInputElement }) => {
        if (Number.isNaN(currentTarget.valueAsNumber)) return;
        const to = clamp(Math.round(currentTarget.valueAsNumber), 0, size - 1);
        model.reslice({ ...slicing, index: slicing.index.with(axis, to) });
      },
    };
    const token = role === "index" && model.token(axis, at);
    return (
      <Fragment key={axis}>
        <Name name={name} size={size} />
        <input type="range" aria-label={`Slide ${name}`} {...position} value={at - (at % step)} />
        <span class="array-row">
          {/* Rounded to the start of its page, the first digit typed would turn back into 0. */}
          <input type="number" aria-label={`Index on ${name}`} {...position} value={at} />
          {token && <span class="array-token">{token}</span>}
        </span>
      </Fragment>
    );
  });
  return <div class="array-axes array-sliders">{sliders}</div>;
}

export function Roles(props: { model: Model; onPatches(axis: number | null): void }) {
  const { model, onPatches } = props;
  const { tokens, patches, square_axes } = model.info;
  const [slicing, labelled] = [model.slicing.value, model.tokenAxes.value];
  const lines = longAxes(model).map(({ axis, size, name }) => {
    const choices = ["rows", "columns", "grid", "index"];
    if (size === 3) choices.push("rgb");
    if (square_axes.includes(axis)) choices.push("patches");
    const named = labelled.includes(axis);
    return (
      <Fragment key={axis}>
        <Name name={name} size={size} />
        <select
          aria-label={`Role of ${name}`}
          value={slicing.roles[axis]}
          onChange={({ currentTarget: { value } }) =>
            value === "patches"
              ? onPatches(axis)
              : model.reslice(assign(slicing, axis, value as Role))
          }
        >
          {choices.map((choice) => (
            <option key={choice}>{choice}</option>
          ))}
        </select>
        <span class="array-row">
          {size === tokens[0]?.length && (
            <button
              type="button"
              title={`Label ${name} with the tokens`}
              aria-pressed={named}
              onClick={() => {
                const others = labelled.filter((other) => other !== axis);
                model.tokenAxes.value = named ? others : [...others, axis];
              }}
            >
              tokens
            </button>
          )}
          {axis === patches && (
            <button
              type="button"
              title="Show the patches as a sequence again"
              aria-pressed
              onClick={() => onPatches(null)}
            >
              patches
            </button>
          )}
        </span>
      </Fragment>
    );
  });
  return <div class="array-axes">{lines}</div>;
}
