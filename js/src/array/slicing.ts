/** Which part of a tensor is shown: the axes that are drawn, and a position on each of the rest. */

import type { ArrayInfo } from "../generated/explorer/array_schema";

type Opening = Pick<ArrayInfo, "shape" | "start" | "patches" | "colour_axis">;

/** A start, a stop and a pooling step for each axis. */
export type Box = [start: number, stop: number, step: number][];
export type Role = "rows" | "columns" | "grid" | "rgb" | "index";

/** How many small multiples are drawn at once. The grid axis is paged by its slider. */
export const PAGE = 64;

export interface Slicing {
  shape: number[];
  roles: Role[];
  index: number[];
}

/** Draws the square of patches, or a colour image, or the last two axes longer than one cell. */
export function firstSlicing({ shape, start, patches, colour_axis }: Opening): Slicing {
  const long = shape.flatMap((size, axis) => (size > 1 ? [axis] : []));
  const roles = shape.map<Role>(() => "index");
  let drawn = long.slice(-2);
  if (patches !== null) drawn = [patches, patches + 1];
  else if (colour_axis !== null) {
    drawn = long.filter((axis) => axis !== colour_axis).slice(-2);
    roles[colour_axis] = "rgb";
  }
  drawn.toReversed().forEach((axis, at) => {
    roles[axis] = at ? "rows" : "columns";
  });
  return { shape, roles, index: shape.map((_, axis) => start?.[axis] ?? 0) };
}

/**
 * Stays on the head or the sample that was chosen last, along each axis that is not drawn. Of the
 * `earlier` slicings, newest first, those count whose shape is the same up to that axis.
 */
export function inherit(slicing: Slicing, ...earlier: Slicing[]): Slicing {
  const [roles, index] = [[...slicing.roles], [...slicing.index]];
  const cut = (role?: Role) => role === "index" || role === "grid";
  for (let axis = 0; cut(roles[axis]); axis++) {
    earlier = earlier.filter(({ shape }) => shape[axis] === slicing.shape[axis]);
    const old = earlier.find((each) => cut(each.roles[axis]));
    index[axis] = old?.index[axis] ?? index[axis] ?? 0;
    const role = old?.roles[axis];
    if (role === "index" || (role && !roles.includes("grid"))) roles[axis] = role;
  }
  return { ...slicing, roles, index };
}

/** Gives an axis a role. The axis that had it takes this one's old role. */
export function assign(slicing: Slicing, axis: number, role: Role): Slicing {
  const old = slicing.roles[axis] ?? "index";
  // Only an axis of three cells can be the colour channels.
  const handed = old === "rgb" && role !== "rgb" ? "index" : old;
  const roles = slicing.roles.map((other, at) =>
    at === axis ? role : other === role && role !== "index" ? handed : other,
  );
  return { ...slicing, roles };
}

/** The cells shown along the axis with this role; a single one when no axis has it. */
export function span(slicing: Slicing, role: Role): [start: number, stop: number] {
  return (
    (sliceBox(slicing)[slicing.roles.indexOf(role)]?.slice(0, 2) as [number, number]) ?? [0, 1]
  );
}

export function sliceBox({ shape, roles, index }: Slicing): Box {
  return shape.map((size, axis) => {
    const at = index[axis] ?? 0;
    if (roles[axis] === "index") return [at, at + 1, 1];
    const first = at - (at % PAGE);
    return roles[axis] === "grid" ? [first, Math.min(first + PAGE, size), 1] : [0, size, 1];
  });
}

export const wholeBox = (shape: number[]): Box => shape.map((size) => [0, size, 1]);

/** The slice, narrowed along the drawn axes. */
export function narrow(slicing: Slicing, spans: Partial<Record<Role, Box[number]>>): Box {
  return sliceBox(slicing).map((whole, axis) => spans[slicing.roles[axis] ?? "index"] ?? whole);
}

/** The Python subscript for a box, such as `[0, 3, :, 16:32]`. */
export function subscript({ shape, roles }: Slicing, box: Box): string {
  const parts = box.map(([start, stop], axis) => {
    if (roles[axis] === "index") return `${start}`;
    return stop - start === shape[axis] ? ":" : `${start}:${stop}`;
  });
  return parts.every((part) => part === ":") ? "" : `[${parts.join(", ")}]`;
}
