// Text reaches the page only as text nodes, never as markup.
export const MIN_CONFIDENCE = 0.5; // a translation below it needs review
const COPIED_LABEL_MILLISECONDS = 1500;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// The state lives in sessionStorage, which belongs to one tab and ends with it. So neither the
// API key nor any text stays in localStorage, a cookie, the URL or the history.
export function loadState(name, defaultValue) {
  try {
    return JSON.parse(sessionStorage.getItem(name)) ?? defaultValue;
  } catch {
    return defaultValue;
  }
}

export function saveState(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    // Storage is disabled or full. The page works without it.
  }
}

// Restores the value of a form field, and saves each change.
export function persistField(field) {
  const value = loadState(field.id, field.value);
  if (!field.options || [...field.options].some((option) => option.value === value)) {
    field.value = value;
  }
  field.addEventListener("input", () => saveState(field.id, field.value));
}

// Scrolls `container` to `element`, without scrolling the page.
export function scrollToChild(container, element) {
  const top = element.offsetTop;
  if (top < container.scrollTop || top + element.offsetHeight > container.scrollTop + container.clientHeight) {
    container.scrollTop = top - container.clientHeight / 2;
  }
}

// Marks `ranges`, which are sorted {start, end} offsets, inside `textarea`. Call it after each
// change of the text, too.
export function highlightRanges(textarea, ranges = []) {
  const layer = textarea.previousElementSibling;
  const text = textarea.value;
  let offset = 0;
  layer.replaceChildren();
  for (const { start, end } of ranges) {
    layer.append(text.slice(offset, start), createElement("mark", {}, text.slice(start, end)));
    offset = end;
  }
  layer.append(text.slice(offset));
  if (ranges.length) scrollToChild(layer.parentElement, layer.firstElementChild);
}

// navigator.clipboard is missing on a page that another machine serves over plain HTTP.
async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const provideText = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", provideText);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", provideText);
  if (!isCopied) throw new Error("the browser refused to copy");
}

export function bindCopyButton(button, getText) {
  let timer;
  button.ariaLive = "polite";
  button.onclick = async () => {
    button.textContent = await copyText(getText()).then(() => "Copied", () => "Not copied");
    clearTimeout(timer);
    timer = setTimeout(() => (button.textContent = "Copy"), COPIED_LABEL_MILLISECONDS);
  };
}

export const isShortcut = (event, key) =>
  (event.ctrlKey || event.metaKey) && !event.shiftKey && !event.altKey && event.key.toLowerCase() === key;
