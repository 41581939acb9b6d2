/** Checks a value against the part of JSON Schema that msgspec writes for our Python types. */

export interface Schema {
  $ref?: string;
  $defs?: Record<string, Schema>;
  anyOf?: Schema[];
  enum?: unknown[];
  type?: string;
  properties?: Record<string, Schema>;
  required?: string[];
  items?: Schema;
  minItems?: number;
  minimum?: number;
  maximum?: number;
}

/** A fault is built on the way out, so that a sound file costs no strings. */
interface Fault {
  cause: string;
  path: string;
}

export function checkSchema(value: unknown, root: Schema): void {
  const targets = new Map(
    Object.entries(root.$defs ?? {}).map(([name, it]) => [`#/$defs/${name}`, it]),
  );
  const fault = (cause: string): Fault => ({ cause, path: "" });
  const inside = (step: string, { cause, path }: Fault) => ({ cause, path: step + path });

  function check(value: unknown, given: Schema): Fault | undefined {
    const schema = targets.get(given.$ref ?? "") ?? given;
    const { type, minimum = -Number.MAX_VALUE, maximum = Number.MAX_VALUE } = schema;
    if (schema.anyOf) {
      // Every union in a snapshot is of one type with null.
      return value === null
        ? undefined
        : check(value, schema.anyOf.find((it) => it.type !== "null") ?? {});
    }
    if (schema.enum && !schema.enum.includes(value)) {
      return fault(`expected one of ${schema.enum.join(", ")}`);
    }
    const found = value === null ? "null" : Array.isArray(value) ? "array" : typeof value;
    if (type && (type === "integer" ? !Number.isInteger(value) : found !== type)) {
      return fault(`expected ${type}, got ${found}`);
    }
    if (typeof value === "number" && !(minimum <= value && value <= maximum)) {
      return fault(`${value} is out of range`);
    }
    if (Array.isArray(value)) {
      if (value.length < (schema.minItems ?? 0)) return fault("too few items");
      for (let index = 0; index < value.length; index++) {
        const inner = check(value[index], schema.items ?? {});
        if (inner) return inside(`[${index}]`, inner);
      }
    } else if (schema.properties) {
      const fields = value as Record<string, unknown>;
      const missing = schema.required?.find((name) => !(name in fields));
      if (missing) return fault(`missing required field \`${missing}\``);
      for (const name in fields) {
        const inner = check(fields[name], schema.properties[name] ?? {});
        if (inner) return inside(`.${name}`, inner);
      }
    }
  }

  const found = check(value, root);
  if (found) throw new Error(`${found.cause} - at \`$${found.path}\``);
}
