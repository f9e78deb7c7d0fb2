// The Translate tab.
import {
  MIN_CONFIDENCE, bindCopyButton, createElement, formatCount, getElement, highlightRanges,
  isShortcut, loadState, persistField, saveState, scrollToChild,
} from "./dom.js";
import { RequestRunner, getLanguagePair, postJson } from "./requests.js";

const ALTERNATIVE_COUNT = 3;
// A word between Python's whitespace characters, by which the server counts words.
const WORD = /(?:[^\s\x1c-\x1f\x85]|\ufeff)+/g;

const sourceBox = getElement("source");
const targetBox = getElement("target");
let flagDescriptions = {};
let sentences = []; // {source, sourceStart, separator, translations, rank, key}
let trailingText = "";
let words = []; // {element, sentenceIndex, wordIndex}
let selectedSentenceIndex = 0;
let selectedWordIndex = -1; // in `words`
let isStale = false;
const chosenTexts = loadState("choices", {}); // the chosen alternative, by each sentence's key

const getTranslation = (sentence) => sentence.translations[sentence.rank];
const isDoubtful = ({ flags, confidence }) => Boolean(flags?.length) || confidence < MIN_CONFIDENCE;
const describeFlags = (flags) => flags.map((flag) => flagDescriptions[flag] ?? flag).join("; ");

// Returns a function from the server's offsets, which count code points, to offsets into `text`.
function mapOffsets(text) {
  const offsets = [0];
  for (const character of text) offsets.push(offsets.at(-1) + character.length);
  return (offset) => offsets[offset];
}

function showResult({ translatedText, sentences: results }) {
  const getSourceOffset = mapOffsets(sourceBox.value);
  const getTargetOffset = mapOffsets(translatedText);
  let targetEnd = 0;
  sentences = results.map(({ source, sourceOffset, targetOffset, translations }) => {
    const targetStart = getTargetOffset(targetOffset);
    const separator = translatedText.slice(targetEnd, targetStart);
    targetEnd = targetStart + translations[0].text.length;
    const key = `${getElement("direction").value} ${source}`;
    const rank = Math.max(0, translations.findIndex(({ text }) => text === chosenTexts[key]));
    return { source, sourceStart: getSourceOffset(sourceOffset), separator, translations, rank, key };
  });
  trailingText = translatedText.slice(targetEnd);
  if (selectedSentenceIndex >= sentences.length) selectedSentenceIndex = 0;
  setStale(false);
  renderTarget();
}

// A stale result belongs to an earlier text or language pair, so it cannot be used.
function setStale(value) {
  isStale = value;
  targetBox.classList.toggle("stale", isStale);
  targetBox.ariaBusy = String(isStale);
  getElement("result-details").classList.toggle("stale", isStale);
  getElement("result-details").inert = isStale;
  getElement("copy-target").disabled = isStale || !sentences.length;
  getElement("target-label").textContent =
    isStale && sentences.length ? "Previous translation" : "Translation";
}

function renderTarget() {
  words = [];
  selectedWordIndex = -1;
  targetBox.replaceChildren();
  sentences.forEach((sentence, sentenceIndex) => {
    const translation = getTranslation(sentence);
    const span = createElement("span", { className: "sentence" });
    span.classList.toggle("doubtful", isDoubtful(translation));
    let offset = 0;
    [...translation.text.matchAll(WORD)].forEach((match, wordIndex) => {
      const element = createElement("span", {}, match[0]);
      element.dataset.index = words.length;
      words.push({ element, sentenceIndex, wordIndex });
      span.append(translation.text.slice(offset, match.index), element);
      offset = match.index + match[0].length;
    });
    span.append(translation.text.slice(offset));
    targetBox.append(sentence.separator, span);
  });
  targetBox.append(trailingText);
  highlightRanges(sourceBox);

  const doubtfulCount = sentences.map(getTranslation).filter(isDoubtful).length;
  getElement("flags").textContent =
    doubtfulCount && sentences.length > 1 ? `Review ${formatCount(doubtfulCount, "underlined sentence")}.` : "";
  getElement("word-hint").hidden = !words.length;
  renderSentence();
}

function renderSentence() {
  const sentence = sentences[selectedSentenceIndex];
  getElement("sentence").hidden = !sentence;
  if (!sentence) return;
  targetBox.querySelector(".selected")?.classList.remove("selected");
  targetBox.children[selectedSentenceIndex].classList.add("selected");
  const translation = getTranslation(sentence);
  getElement("sentence-label").textContent = `Sentence ${selectedSentenceIndex + 1} of ${sentences.length}`;
  getElement("quality").replaceChildren(...createQualityLabels(translation));
  getElement("matches").replaceChildren(...(translation.matches ?? []).map(createMatchItem));
  const items = sentence.translations.map(({ text }, rank) => {
    const onclick = (event) => event.detail > 1 || chooseAlternative(sentence, rank);
    const button = createElement("button", { dir: "auto", lang: targetBox.lang, onclick }, text);
    return createElement("li", {}, button);
  });
  getElement("alternatives").replaceChildren(...items.toSpliced(sentence.rank, 1));
  getElement("alternatives-label").hidden = items.length < 2;
  getElement("post-edit-text").value = translation.text;
}

function createQualityLabels(translation) {
  const { confidence, flags = [], origin, matchRate } = translation;
  const badges = [];
  if (confidence != null) badges.push(`Confidence ${Math.round(100 * confidence)}%`);
  if (origin) badges.push(`${origin === "memory" ? "From the memory" : "Fuzzy match"} ${matchRate}%`);
  const labels = badges.map((text) => createElement("span", { className: "badge" }, text));
  if (isDoubtful(translation)) {
    const reason = describeFlags(flags.length ? flags : ["low_confidence"]);
    labels.push(createElement("span", { className: "warning" }, `Needs review: ${reason}.`));
  }
  return labels;
}

function createMatchItem({ source, target, matchRate, memory }) {
  return createElement(
    "li",
    {},
    createElement("p", { className: "hint" }, `${matchRate}% match in ${memory}`),
    createElement("p", { dir: "auto", lang: sourceBox.lang }, source),
    createElement("p", { dir: "auto", lang: targetBox.lang }, target),
  );
}

function chooseAlternative(sentence, rank) {
  sentence.rank = rank;
  chosenTexts[sentence.key] = getTranslation(sentence).text;
  saveState("choices", chosenTexts);
  renderTarget();
  targetBox.focus();
}

// Marks the word at `index` of `words`, and its aligned words in the source box.
function markWord(index) {
  targetBox.querySelector(".linked")?.classList.remove("linked");
  if (isStale || !words[index]) return highlightRanges(sourceBox);
  const { element, sentenceIndex, wordIndex } = words[index];
  const sentence = sentences[sentenceIndex];
  const sourceWords = [...sentence.source.matchAll(WORD)];
  const ranges = getTranslation(sentence)
    .links.filter(([, targetIndex]) => targetIndex === wordIndex)
    .map(([sourceIndex]) => {
      const start = sentence.sourceStart + sourceWords[sourceIndex].index;
      return { start, end: start + sourceWords[sourceIndex][0].length };
    });
  element.classList.add("linked");
  highlightRanges(sourceBox, ranges);
}

function selectWord(index) {
  if (isStale || !words[index]) return;
  selectedWordIndex = index;
  markWord(index);
  scrollToChild(targetBox, words[index].element);
  if (words[index].sentenceIndex !== selectedSentenceIndex) {
    selectedSentenceIndex = words[index].sentenceIndex;
    postEditRunner.cancel();
    renderSentence();
  }
}

function handleTargetKey(event) {
  if (isShortcut(event, "a")) {
    getSelection().selectAllChildren(targetBox);
    return event.preventDefault();
  }
  if (isShortcut(event, "c") && getSelection().isCollapsed) return getElement("copy-target").click();
  if (event.shiftKey || event.altKey || event.ctrlKey || event.metaKey || !words.length) return;
  const findFirstWord = (index) => words.findIndex(({ sentenceIndex }) => sentenceIndex === index);
  const step = getComputedStyle(targetBox).direction === "rtl" ? -1 : 1;
  const moveBy = (count) =>
    selectedWordIndex < 0 ? findFirstWord(selectedSentenceIndex) : selectedWordIndex + count;
  const index = {
    ArrowRight: moveBy(step),
    ArrowLeft: moveBy(-step),
    ArrowDown: findFirstWord(selectedSentenceIndex + 1),
    ArrowUp: findFirstWord(selectedSentenceIndex - 1),
  }[event.key];
  if (index === undefined) return;
  selectWord(index);
  event.preventDefault();
}

const runner = new RequestRunner({
  statusElement: getElement("translate-status"),
  busyMessage: "Translating…",
  send: (signal) =>
    postJson("translate", signal, {
      q: sourceBox.value,
      ...getLanguagePair(),
      alternatives: ALTERNATIVE_COUNT,
      alignment: true,
      sentences: true,
    }),
  showResult,
});

const postEditRunner = new RequestRunner({
  statusElement: getElement("post-edit-status"),
  busyMessage: "Saving…",
  send: (signal) =>
    postJson("suggest", signal, {
      q: sentences[selectedSentenceIndex].source,
      s: getElement("post-edit-text").value,
      ...getLanguagePair(),
    }),
  showResult() {
    delete chosenTexts[sentences[selectedSentenceIndex].key];
    saveState("choices", chosenTexts);
    postEditRunner.showStatus("Saved.");
    runner.start();
  },
});

export function refreshTranslation() {
  const { source, target } = getLanguagePair();
  sourceBox.lang = getElement("source-highlight").lang = source;
  targetBox.lang = target;
  postEditRunner.cancel();
  if (sourceBox.value.trim()) {
    setStale(true);
    markWord(-1);
    runner.startAfterTyping();
  } else {
    runner.cancel();
    showResult({ translatedText: "", sentences: [] });
  }
}

export function initializeTranslateTab(settings, descriptions) {
  flagDescriptions = descriptions;
  persistField(sourceBox);
  sourceBox.oninput = refreshTranslation;
  targetBox.onkeydown = handleTargetKey;
  targetBox.onclick = (event) => selectWord(Number(event.target.dataset.index));
  targetBox.onpointerover = (event) => {
    if (event.target.dataset.index) markWord(Number(event.target.dataset.index));
  };
  targetBox.onpointerleave = () => markWord(selectedWordIndex);
  bindCopyButton(getElement("copy-target"), () => targetBox.textContent);
  getElement("post-edit").hidden = !settings.suggestions;
  getElement("save-post-edit").onclick = () => postEditRunner.start();
}
