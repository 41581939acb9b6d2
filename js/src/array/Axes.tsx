/** One line for each axis: what it is used for and, unless it is drawn, where it is cut. */

import { clamp } from "./geometry";
import type { Model } from "./model";
import { assign, PAGE, type Role } from "./slicing";

const ROLES: Role[] = ["rows", "columns", "grid", "index"];

export function Axes({ model }: { model: Model }) {
  return (
    <div class="array-axes">
      {model.info.shape.map(
        (size, axis) => size > 1 && <Axis key={axis} {...{ model, axis, size }} />,
      )}
    </div>
  );
}

function Axis({ model, axis, size }: { model: Model; axis: number; size: number }) {
  const slicing = model.slicing.value;
  const [role, at] = [slicing.roles[axis], slicing.index[axis] ?? 0];
  const step = role === "grid" ? PAGE : 1;
  const position = {
    min: 0,
    max: size - 1,
    step,
    value: at - (at % step),
    onInput: ({ currentTarget }: { currentTarget: HTMLInputElement }) => {
      if (Number.isNaN(currentTarget.valueAsNumber)) return;
      const to = clamp(Math.round(currentTarget.valueAsNumber), 0, size - 1);
      model.reslice({ ...slicing, index: slicing.index.with(axis, to) });
    },
  };
  const axes = model.tokenAxes.value;
  const named = axes.includes(axis);
  return (
    <>
      <span class="muted">
        axis {axis} <b>{size.toLocaleString("en")}</b>
      </span>
      <select
        aria-label={`Role of axis ${axis}`}
        value={role}
        onChange={(event) =>
          model.reslice(assign(slicing, axis, event.currentTarget.value as Role))
        }
      >
        {ROLES.map((name) => (
          <option key={name}>{name}</option>
        ))}
      </select>
      <span class="array-row">
        {(role === "index" || (role === "grid" && size > PAGE)) && (
          <>
            <input type="range" aria-label={`Slide axis ${axis}`} {...position} />
            {role === "index" && (
              <input type="number" aria-label={`Index on axis ${axis}`} {...position} />
            )}
          </>
        )}
        {size === model.info.tokens.length && (
          <button
            type="button"
            class="array-token"
            title="Label this axis with the tokens"
            aria-pressed={named}
            onClick={() => {
              model.tokenAxes.value = named
                ? axes.filter((other) => other !== axis)
                : [...axes, axis];
            }}
          >
            {(role === "index" && model.token(axis, at)) || "tokens"}
          </button>
        )}
      </span>
    </>
  );
}
