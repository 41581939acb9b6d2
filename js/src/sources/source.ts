/** Where the explorer gets its data: a kernel, or a file. It asks both the same questions. */

export interface Request {
  type: string;
  [field: string]: unknown;
}

export interface Reply<T = unknown> {
  result: T;
  buffers: DataView[];
}

export interface Source {
  /** Rejects with the reason when there is no answer, or once `signal` aborts. */
  request<T = unknown>(request: Request, signal?: AbortSignal): Promise<Reply<T>>;
}

/** The same source with `fields` added to every request, as to say which of two runs is meant. */
export function withFields(source: Source, fields: Record<string, unknown>): Source {
  return { request: (request, signal) => source.request({ ...fields, ...request }, signal) };
}
