/** Opens a value. Given a preview, that takes one trip to the kernel. */

import type { ShownValue } from "../app/feature";
import type { ArrayInfo, Preview } from "../generated/explorer/array_schema";
import type { Choices } from "./choices";
import { Loader } from "./loader";
import { Model, QUICK_CELLS } from "./model";

const USUAL_TILE_CELLS = 128 * 128;

export interface Opening extends Pick<ShownValue, "source" | "target"> {
  choices: Choices;
  countAnyway: boolean;
  /** What the value is expected to be, and the room that its picture will have. */
  guess?: Preview & { width: number; height: number };
}

/** The model ends when `life` does, and leaves its choices for the next. */
export async function openValue(opening: Opening, life: AbortSignal) {
  const { source, target, choices, guess } = opening;
  const patches = choices.patches.peek();
  const request = {
    type: "array_info",
    target,
    aspect: choices.aspect.peek(),
    patches: patches?.axis,
    patches_origin: patches?.origin,
    count_anyway: opening.countAnyway,
  };
  const reply = source.request<ArrayInfo>(request, life);
  const loader = new Loader(source);
  life.addEventListener("abort", () => loader.dispose());
  if (guess && !patches) {
    // If the guess is right, the real model asks for the same tiles and finds them on their way.
    const expected = new Model(loader, target, guessedInfo(guess, choices), choices.visits);
    expected.size.value = guess;
    // A request cannot be taken back, so only a slice that reads quickly is worth a guess.
    if (expected.rangeCells.value <= QUICK_CELLS) loader.prefetch(expected.requests.value);
  }
  const { result: info } = await reply;
  life.throwIfAborted();
  if (info.missing) return { info };
  const model = new Model(loader, target, info, choices.visits);
  const stop = model.load();
  life.addEventListener("abort", () => {
    stop();
    choices.remember(model.visit());
  });
  return { info, model };
}

function guessedInfo({ shape, start }: Preview, { aspect, visits }: Choices): ArrayInfo {
  const { tokens = [], tile_cells = USUAL_TILE_CELLS } = visits[0]?.info ?? {};
  const isGradient = aspect.peek() === "gradient";
  return {
    ...{ aspect: isGradient ? "gradient" : "value", aspects: [], missing: "", notes: [] },
    ...{ shape, dtype: "", names: [], patches: null, square_axes: [], lowest: null, accessor: "" },
    ...{ tile_cells, nonfinite: null, live: false, start: (!isGradient && start) || null, tokens },
    ...{ colour_axis: null, negligible: 0, samples: null },
    token_axes: shape.flatMap((size, axis) => (size === tokens[0]?.length ? [axis] : [])),
  } as ArrayInfo;
}
