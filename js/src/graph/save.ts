/** Saves the picture as it is shown, in a form that slides and drawing programs can read. */

import { download } from "../app/download";
import { labelWidth } from "./measure";

const STYLES = (
  "fill stroke stroke-width stroke-dasharray stroke-linejoin opacity " +
  "font-family font-size font-style font-weight text-anchor"
).split(" ");
// Browsers refuse a canvas that is much larger.
const MAX_SIDE = 16_000;
const [MARGIN, LINE, SWATCH] = [12, 18, 24];

export async function savePicture(picture: SVGSVGElement, name: string, format: "svg" | "png") {
  const copy = picture.cloneNode(true) as SVGSVGElement;
  const copies = copy.querySelectorAll("*");
  // Other programs know no style sheets, variables or colour mixes, so each value is written out.
  picture.querySelectorAll("*").forEach((element, index) => {
    const style = getComputedStyle(element);
    copies[index]?.removeAttribute("style");
    for (const name of STYLES)
      copies[index]?.setAttribute(name, plain(style.getPropertyValue(name)));
  });
  for (const control of copy.querySelectorAll(".reach, .toggle rect")) control.remove();
  const legend = legendOf(picture);
  const width = Math.ceil(Math.max(picture.width.baseVal.value, legend.width));
  const height = picture.height.baseVal.value + legend.height;
  const fill = plain(getComputedStyle(picture).fill);
  // The legend goes above the graph, where a tall picture is first looked at.
  copy.prepend(svg("path", { d: `M0,${-legend.height}h${width}v${height}H0Z`, fill }));
  copy.append(...legend.parts);
  const frame = { width, height, viewBox: `0 ${-legend.height} ${width} ${height}` };
  for (const [name, value] of Object.entries(frame)) copy.setAttribute(name, `${value}`);
  const text = new XMLSerializer().serializeToString(copy);
  if (format === "svg") return download(`${name}.svg`, new Blob([text], { type: "image/svg+xml" }));

  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(text)}`;
  await image.decode();
  const scale = Math.min(2, MAX_SIDE / Math.max(width, height));
  const canvas = new OffscreenCanvas(width * scale, height * scale);
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  download(`${name}.png`, await canvas.convertToBlob());
}

/** The legend on screen, with one line for its name, for each colour and for its note. */
function legendOf(picture: SVGSVGElement) {
  const lines = [...(picture.closest(".stage")?.querySelectorAll(".legend > *") ?? [])];
  const height = lines.length && lines.length * LINE + MARGIN;
  const parts = lines.flatMap((line, at) => {
    const [y, swatch] = [MARGIN + at * LINE - height, line.querySelector("rect")];
    const { color, fontWeight } = getComputedStyle(line);
    const text = svg("text", {
      ...{ x: MARGIN + (swatch ? SWATCH : 0), y: y + 10, fill: plain(color), "font-size": 11 },
      ...{ "font-family": getComputedStyle(picture).fontFamily, "font-weight": fontWeight },
    });
    text.textContent = line.textContent;
    if (!swatch) return [text];
    const { fill, stroke } = getComputedStyle(swatch);
    const box = { x: MARGIN, y, width: 18, height: 12, rx: 3 };
    return [svg("rect", { ...box, fill: plain(fill), stroke: plain(stroke) }), text];
  });
  const widths = lines.map(({ textContent }) => labelWidth(textContent) + 2 * MARGIN + SWATCH);
  return { parts, width: Math.max(0, ...widths), height };
}

function svg(tag: string, attributes: Record<string, string | number>): SVGElement {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  return element;
}

function plain(value: string): string {
  const mixed = /^color\(srgb (\S+) (\S+) ([^\s)]+)/.exec(value)?.slice(1);
  return mixed ? `rgb(${mixed.map((share) => Math.round(Number(share) * 255))})` : value;
}
