// The File tab.
import { MIN_CONFIDENCE, createElement, formatCount, getElement } from "./dom.js";
import { RequestRunner, createSizeError, getLanguagePair, sendRequest } from "./requests.js";

const TIMEOUT_SECONDS = 300;

const fileInput = getElement("upload");
let flagDescriptions = {};
let sizeLimit = 0;
let isOutdated = false;

async function translateFile(signal) {
  const [file] = fileInput.files;
  if (file.size > sizeLimit) throw createSizeError(`the file is over ${sizeLimit / 1e6} MB`);
  const fields = {
    ...getLanguagePair(),
    ...(getElement("review").checked ? { review: true } : { review_below: MIN_CONFIDENCE }),
    encoding: getElement("encoding").value.trim(),
    api_key: getElement("key").value,
    file,
  };
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  const result = await (await sendRequest("translate_file", signal, form)).json();
  // The URL expires, so the page fetches it at once. A relative path also works behind a proxy.
  const downloadName = result.translatedFileUrl.split("/").at(-1);
  const blob = await (await sendRequest(`download_file/${downloadName}`, signal)).blob();
  return { ...result, blob, filename: decodeURIComponent(downloadName).replace(/^[^.]*\./, "") };
}

function showResult({ blob, filename, statistics, flaggedUnits }) {
  const link = getElement("download");
  URL.revokeObjectURL(link.href);
  Object.assign(link, { href: URL.createObjectURL(blob), download: filename });
  link.textContent = `Download ${filename}`;
  const counts = [
    [statistics.exactMatches, "from the memory"],
    [statistics.fuzzyMatches, "with a fuzzy match"],
    [statistics.kept, "kept"],
    [statistics.skipped, "skipped"],
    [statistics.flagged, "to review"],
  ];
  const phrases = counts.filter(([count]) => count).map(([count, label]) => `, ${count} ${label}`);
  getElement("file-summary").textContent =
    `${formatCount(statistics.translated, "segment")} translated${phrases.join("")}.`;
  const items = flaggedUnits.map(({ source, flags }) => {
    const reasons = flags.map((flag) => flagDescriptions[flag] ?? flag).join("; ");
    return createElement(
      "li",
      {},
      createElement("div", { dir: "auto" }, source),
      createElement("div", { className: "warning" }, reasons),
    );
  });
  getElement("flagged-units").replaceChildren(...items);
  getElement("file-result").hidden = false;
}

const runner = new RequestRunner({
  statusElement: getElement("file-status"),
  busyMessage: "Translating…",
  send: translateFile,
  showResult,
  timeoutSeconds: TIMEOUT_SECONDS,
});

// Discards the result. A hidden tab translates its file again only when it is opened.
export function refreshFile() {
  getElement("file-result").hidden = true;
  runner.cancel();
  isOutdated = getElement("file").hidden;
  if (fileInput.files.length && !isOutdated) runner.startAfterTyping();
}

export function resumeFile() {
  if (isOutdated) refreshFile();
}

export function initializeFileTab(settings, descriptions) {
  flagDescriptions = descriptions;
  sizeLimit = settings.fileSizeLimit;
  const suffixes = settings.supportedFilesFormat;
  fileInput.accept = suffixes.join(",");
  fileInput.onchange = getElement("review").onchange = getElement("encoding").onchange = refreshFile;
  getElement("file-hint").textContent = `Or drop a file here. Up to ${sizeLimit / 1e6} MB: ${suffixes.join(" ")}`;

  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragover = (event) => {
    if (hasFiles(event)) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    fileInput.files = event.dataTransfer.files;
    getElement("file-tab").click();
    refreshFile();
  };
}
