/** The script of every offline page. It starts the app that the page's data element names. */

import { mountDiff } from "./compare/mount";
import { mountReport } from "./report/mount";
import { mountReportChart } from "./run/mount";
import { mountViewer } from "./viewer/mount";

const APPS: Record<string, (host: HTMLElement, data: unknown) => void> = {
  report: mountReport,
  run: () => mountReportChart(),
  diff: mountDiff,
  viewer: mountViewer,
};

const data = document.getElementById("tl-data");
const host = document.getElementById("tl-app");
if (data && host) APPS[data.dataset.app ?? ""]?.(host, JSON.parse(data.textContent));
