/** Saves the picture as it is shown, in a form that slides and drawing programs can read. */

import { download } from "../app/download";

const STYLES = (
  "fill stroke stroke-width stroke-dasharray stroke-linejoin opacity " +
  "font-family font-size font-style font-weight text-anchor"
).split(" ");
// Browsers refuse a canvas that is much larger.
const MAX_SIDE = 16_000;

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
  const [width, height] = [picture.width.baseVal.value, picture.height.baseVal.value];
  const ground = document.createElementNS(picture.namespaceURI, "path");
  ground.setAttribute("d", `M0,0H${width}V${height}H0Z`);
  ground.setAttribute("fill", plain(getComputedStyle(picture).fill));
  copy.prepend(ground);
  copy.setAttribute("viewBox", `0 0 ${width} ${height}`);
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

function plain(value: string): string {
  const mixed = /^color\(srgb (\S+) (\S+) ([^\s)]+)/.exec(value)?.slice(1);
  return mixed ? `rgb(${mixed.map((share) => Math.round(Number(share) * 255))})` : value;
}
