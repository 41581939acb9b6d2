/** The features that every explorer has. Each decides for itself whether it applies. */

import { feature as compare } from "../compare";
import { feature as findings } from "../findings";
import { feature as gradients } from "../gradients";
import { feature as memory } from "../memory";
import { feature as notes } from "../notes";
import type { Feature } from "./feature";

export const features: Feature[] = [compare, findings, gradients, memory, notes];
