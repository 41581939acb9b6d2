/** A source that answers from data embedded in a file. */

import type { Embedded, Place, Scope } from "../generated/graph/schema";
import type { Document } from "../generated/records/schema";
import { Records } from "./records";
import { cone, search } from "./search";
import type { Reply, Request, Source } from "./source";

export type Handlers = Record<string, (request: Request) => Reply | Promise<Reply>>;

export class EmbeddedSource implements Source {
  readonly document: Document | null;
  private readonly scopes: Map<string, Scope>;
  private readonly known?: Records;

  constructor(
    private readonly data: Omit<Embedded, "omitted_scopes">,
    private readonly handlers: Handlers = {},
  ) {
    this.document = data.document;
    this.scopes = new Map([...data.overview.scopes, ...data.scopes].map((it) => [it.id, it]));
    if (data.document) this.known = new Records(data.document);
  }

  async request<T>(request: Request, signal?: AbortSignal): Promise<Reply<T>> {
    const reply = await (this.handlers[request.type]?.(request) ?? this.answer(request));
    signal?.throwIfAborted();
    return reply as Reply<T>;
  }

  private get records(): Records {
    if (!this.known) throw new Error("The trace was too large for its records to be in this file.");
    return this.known;
  }

  private answer(request: Request): Reply {
    const reply = (result: unknown, ...buffers: DataView[]) => ({ result, buffers });
    const { kind, index, key, start, stop } = request as unknown as Place;
    switch (request.type) {
      case "graph_overview":
        return reply(this.data.overview);
      case "graph_scope": {
        const scope = this.scopes.get(request.scope as string);
        if (!scope) throw new Error("The trace was too large for this part to be in this file.");
        return reply(scope);
      }
      case "graph_find":
        return reply(
          typeof key === "string" ? this.records.find(key) : this.records.place("op", key),
        );
      case "graph_details":
        return reply(this.records.details(kind, index));
      case "graph_search":
        return reply(search(this.records, request.query as string, request.position as number));
      case "graph_cone":
        return reply(null, cone(this.records.document.ops, start, stop, !!request.upstream));
      default:
        throw new Error("That is not in this file.");
    }
  }
}
