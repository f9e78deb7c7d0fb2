import { createElement, getElement } from "./dom.js";

const TYPING_DELAY_MILLISECONDS = 250;
const TIMEOUT_SECONDS = 15; // doubles after each timeout, so that a long text still finishes
const MAX_RETRY_DELAY_SECONDS = 15;

class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Returns the response to a GET request, or with `body` to a POST request, if it succeeds.
export async function sendRequest(path, signal, body) {
  const response = await fetch(path, { method: body ? "POST" : "GET", body, signal });
  if (response.ok) return response;
  const content = await response.json().catch(() => null); // a proxy answers in HTML
  throw new RequestError(content?.error ?? `the server answered ${response.status}`, response.status);
}

export async function postJson(path, signal, fields) {
  const json = JSON.stringify({ ...fields, api_key: getElement("key").value });
  const body = new Blob([json], { type: "application/json" });
  return (await sendRequest(path, signal, body)).json();
}

export function getLanguagePair() {
  const [source, target] = getElement("direction").value.split(":");
  return { source, target };
}

// Runs one request at a time, and shows its progress or failure in `statusElement`. It retries
// after a failure that may be temporary. `send(signal)` returns the argument of `showResult`.
export class RequestRunner {
  #timer;
  #controller;

  constructor({ statusElement, busyMessage, send, showResult, timeoutSeconds = TIMEOUT_SECONDS }) {
    Object.assign(this, { statusElement, busyMessage, send, showResult, timeoutSeconds });
  }

  showStatus(message, className = "", ...children) {
    this.statusElement.className = `status ${className}`;
    this.statusElement.replaceChildren(message, ...children);
  }

  // Aborting the request also frees the server's work.
  cancel() {
    clearTimeout(this.#timer);
    this.#controller?.abort();
    this.showStatus("");
  }

  start(delayMilliseconds = 0) {
    this.cancel();
    this.showStatus(this.busyMessage, "busy");
    this.#timer = setTimeout(() => this.#run(0, this.timeoutSeconds), delayMilliseconds);
  }

  startAfterTyping() {
    this.start(TYPING_DELAY_MILLISECONDS);
  }

  async #run(failureCount, timeoutSeconds) {
    const controller = new AbortController();
    this.#controller = controller;
    let isTimedOut = false;
    this.#timer = setTimeout(() => {
      isTimedOut = true;
      controller.abort();
    }, 1000 * timeoutSeconds);

    let result;
    let error;
    try {
      result = await this.send(controller.signal);
    } catch (caught) {
      error = caught;
    }
    if (controller.signal.aborted && !isTimedOut) return;
    clearTimeout(this.#timer);
    if (!error) {
      this.showStatus("");
      this.showResult(result);
      return;
    }

    let reason = error.status ? error.message : "the server cannot be reached";
    if (isTimedOut) reason = `the server did not answer within ${timeoutSeconds} s`;
    const isTemporary = !error.status || error.status >= 500 || [408, 429].includes(error.status);
    if (error.status === 403 && reason.includes("API key")) getElement("key-row").hidden = false;
    const retryButton = createElement("button", { onclick: () => this.start() }, "Retry");
    this.showStatus(`Failed: ${reason}.${isTemporary ? " Retrying…" : ""}`, "error", retryButton);
    if (isTemporary) {
      const nextTimeoutSeconds = isTimedOut ? 2 * timeoutSeconds : timeoutSeconds;
      const delaySeconds = Math.min(2 ** failureCount, MAX_RETRY_DELAY_SECONDS);
      this.#timer = setTimeout(() => this.#run(failureCount + 1, nextTimeoutSeconds), 1000 * delaySeconds);
    }
  }
}

// The error of a request that the server would refuse with HTTP 413.
export const createSizeError = (message) => new RequestError(message, 413);
