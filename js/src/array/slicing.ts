/** Which part of a tensor is shown: the axes that are drawn, and a position on each of the rest. */

/** A start, a stop and a pooling step for each axis. */
export type Box = [start: number, stop: number, step: number][];
export type Role = "rows" | "columns" | "grid" | "index";

/** How many small multiples are drawn at once. The grid axis is paged by its slider. */
export const PAGE = 64;

export interface Slicing {
  shape: number[];
  roles: Role[];
  index: number[];
}

/** Draws the last two axes that have more than one cell. */
export function firstSlicing(shape: number[], start?: number[] | null): Slicing {
  const long = shape.flatMap((size, axis) => (size > 1 ? [axis] : []));
  const roles = shape.map<Role>((_, axis) =>
    axis === long.at(-1) ? "columns" : axis === long.at(-2) ? "rows" : "index",
  );
  return { shape, roles, index: shape.map((_, axis) => start?.[axis] ?? 0) };
}

/** Gives an axis a role. The axis that had it takes this one's old role. */
export function assign(slicing: Slicing, axis: number, role: Role): Slicing {
  const old = slicing.roles[axis] ?? "index";
  const roles = slicing.roles.map((other, at) =>
    at === axis ? role : other === role && role !== "index" ? old : other,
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
