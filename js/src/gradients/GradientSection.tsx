/** The inspector's facts about an adjoint, and on request the contributions that make it up. */

import { useState } from "preact/hooks";
import type { App } from "../app/state";
import type { Shares } from "../generated/explorer/gradient_requests";
import type { Details } from "../generated/graph/schema";
import type { Gradient } from "../generated/records/schema";
import { size } from "./rows";

const ZERO = { stop: "stop-gradient", unused: "does not lead to the loss" };

function describe({ norm, nonfinite }: Gradient): string {
  if (!nonfinite && norm === 0) return "norm 0: it underflowed, or a derivative on its way was 0";
  if (!nonfinite) return `norm ${size(norm)}`;
  return `${nonfinite.toLocaleString("en")} NaN or infinite; norm of the rest ${size(norm)}`;
}

interface Props {
  app: App;
  details: Details;
  focused: boolean;
  onFocus(): void;
}

export function GradientSection({ app, details, focused, onFocus }: Props) {
  const [shares, setShares] = useState<Shares | string>();
  const grad = (details.op ?? details.param)?.grad;
  const ask = () => {
    setShares("Replaying its uses…");
    const request = { type: "gradient_shares", param: !details.op, index: details.place.index };
    app.source.value.request<Shares>(request, app.signal).then(
      ({ result }) => setShares(result),
      (error: Error) => setShares(error.message),
    );
  };
  return (
    <div class="gradient-section">
      <h3>Gradient</h3>
      <p class={grad ? (grad.nonfinite ? "error" : "") : "muted"}>
        {grad ? describe(grad) : "No gradient reached it."}
      </p>
      {grad?.began_here && <p class="error">Its derivative made a NaN or infinite gradient.</p>}
      {grad && (
        <div class="gradient-buttons">
          <button type="button" aria-pressed={focused} onClick={onFocus}>
            Focus on what feeds it
          </button>
          {app.live && !shares && (
            <button type="button" onClick={ask}>
              Contributions
            </button>
          )}
        </div>
      )}
      {typeof shares === "string" && <p class="muted">{shares}</p>}
      {typeof shares === "object" && (
        <ul class="gradient-shares">
          {shares.shown.map(({ consumer, operand, kind, size: part }) => (
            <li key={`${consumer} ${operand} ${kind}`}>
              <button type="button" class="link" onClick={() => app.select(consumer)}>
                {consumer}
              </button>
              <span class="muted">{kind === "seed" ? "seed" : `operand ${operand}`}</span>
              <span class={part.nonfinite ? "error" : ""}>
                {kind === "stop" || kind === "unused" ? ZERO[kind] : describe(part)}
              </span>
            </li>
          ))}
          {shares.total > shares.shown.length && (
            <li class="muted">{`shown ${shares.shown.length} of ${shares.total}`}</li>
          )}
        </ul>
      )}
    </div>
  );
}
