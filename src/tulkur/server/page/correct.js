// The Correct tab. Offsets count UTF-16 units, as JavaScript's strings do.
import {
  bindCopyButton, createElement, formatCount, getElement, highlightRanges, isShortcut, loadState,
  persistField, saveState,
} from "./dom.js";
import { RequestRunner, postJson } from "./requests.js";

const CONTEXT_LENGTH = 30; // characters on each side of an edit

const draftBox = getElement("draft");
const editList = getElement("edits");
let edits = []; // {start, end, replacement, message, type}
let rejectedEdits = loadState("rejected", []);
let previousText = ""; // the text that the offsets of `rejectedEdits` refer to
let undoStack = []; // {text, edits, rejectedEdits, index} before each decision

// Returns `edits` after the text from `start` to `end` became `length` units long, without those
// that the change overlaps.
function shiftEdits(edits, start, end, length) {
  const shift = length - (end - start);
  return edits.flatMap((edit) => {
    if (edit.end <= start) return [edit];
    return edit.start < end ? [] : [{ ...edit, start: edit.start + shift, end: edit.end + shift }];
  });
}

// Moves the rejected edits along with what was typed. The caret follows the typed text.
function trackTyping() {
  const text = draftBox.value;
  const commonLength = Math.min(text.length, previousText.length);
  const maxSuffixLength = Math.min(commonLength, text.length - draftBox.selectionEnd);
  let suffixLength = 0;
  while (suffixLength < maxSuffixLength && text.at(-1 - suffixLength) === previousText.at(-1 - suffixLength)) {
    suffixLength++;
  }
  let start = 0;
  while (start < commonLength - suffixLength && text[start] === previousText[start]) start++;
  const end = previousText.length - suffixLength;
  rejectedEdits = shiftEdits(rejectedEdits, start, end, text.length - suffixLength - start);
}

function saveDraft() {
  previousText = draftBox.value;
  saveState(draftBox.id, draftBox.value);
  saveState("rejected", rejectedEdits);
  highlightRanges(draftBox);
  getElement("undo").disabled = !undoStack.length;
  getElement("copy-draft").disabled = !draftBox.value;
}

function decideEdit(index, isAccepted) {
  undoStack.push({ text: draftBox.value, edits, rejectedEdits, index });
  const edit = edits[index];
  edits = edits.toSpliced(index, 1);
  if (isAccepted) {
    draftBox.setRangeText(edit.replacement, edit.start, edit.end);
    edits = shiftEdits(edits, edit.start, edit.end, edit.replacement.length);
    rejectedEdits = shiftEdits(rejectedEdits, edit.start, edit.end, edit.replacement.length);
  } else {
    rejectedEdits = [...rejectedEdits, edit];
  }
  renderEdits();
  focusEdit(index);
}

function undoDecision() {
  const state = undoStack.pop();
  draftBox.value = state.text;
  ({ edits, rejectedEdits } = state);
  renderEdits();
  focusEdit(state.index);
}

function focusEdit(index) {
  const item = editList.children[Math.min(index, edits.length - 1)];
  (item?.querySelector("button") ?? getElement("undo")).focus();
}

function createEditItem(edit, index) {
  const { start, end, replacement, message, type } = edit;
  const text = draftBox.value;
  const before = text.slice(Math.max(0, start - CONTEXT_LENGTH), start);
  const after = text.slice(end, end + CONTEXT_LENGTH);
  const context = createElement(
    "p",
    { dir: "auto" },
    start > CONTEXT_LENGTH ? before.replace(/^\S*\s/, "… ") : before,
    createElement("del", {}, text.slice(start, end)),
    " ",
    createElement("ins", {}, replacement),
    end + CONTEXT_LENGTH < text.length ? after.replace(/\s\S*$/, " …") : after,
  );
  // The next edit's button takes this one's position, and would get a double click's second half.
  const createButton = (label, isAccepted) => {
    const onclick = (event) => {
      if (event.detail <= 1) decideEdit(index, isAccepted);
    };
    return createElement("button", { ariaLabel: `${label}: ${message}`, onclick }, label);
  };
  const item = createElement(
    "li",
    { className: "card" },
    createElement("span", { className: "badge", hidden: !type }, type ?? ""),
    context,
    createButton("Accept", true),
    createButton("Reject", false),
  );
  for (const name of ["pointerenter", "focusin"]) {
    item.addEventListener(name, () => highlightRanges(draftBox, [edit]));
  }
  return item;
}

function renderEdits() {
  saveDraft();
  editList.replaceChildren(...edits.map(createEditItem));
  runner.showStatus(edits.length ? `${formatCount(edits.length, "suggestion")}.` : "No suggestions.");
}

const runner = new RequestRunner({
  statusElement: getElement("correct-status"),
  busyMessage: "Checking…",
  send: (signal) =>
    postJson("v2/check", signal, { text: draftBox.value, language: getElement("language").value }),
  showResult({ matches }) {
    const getKey = ({ start, end, replacement }) => `${start} ${end} ${replacement}`;
    const rejectedKeys = new Set(rejectedEdits.map(getKey));
    edits = matches
      .map(({ offset, length, replacements, message, shortMessage }) => ({
        start: offset,
        end: offset + length,
        replacement: replacements[0].value,
        message,
        type: shortMessage,
      }))
      .filter((edit) => !rejectedKeys.has(getKey(edit)));
    renderEdits();
  },
});

export function refreshEdits() {
  edits = [];
  undoStack = [];
  editList.replaceChildren();
  draftBox.lang = getElement("draft-highlight").lang = getElement("language").value;
  saveDraft();
  if (draftBox.value.trim()) runner.startAfterTyping();
  else runner.cancel();
}

export function initializeCorrectTab() {
  persistField(draftBox);
  draftBox.oninput = () => {
    trackTyping();
    refreshEdits();
  };
  getElement("undo").onclick = undoDecision;
  getElement("correct").onkeydown = (event) => {
    if (isShortcut(event, "z") && undoStack.length) {
      undoDecision();
      event.preventDefault();
    } else if (event.repeat && event.key === "Enter" && event.target !== draftBox) {
      event.preventDefault(); // a held key would accept every edit
    }
  };
  bindCopyButton(getElement("copy-draft"), () => draftBox.value);
}
