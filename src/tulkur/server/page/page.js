// Loads the server's languages and settings, and switches between the tabs.
import { initializeCorrectTab, refreshEdits } from "./correct.js";
import { getElement, loadState, persistField, saveState } from "./dom.js";
import { initializeFileTab, refreshFile, resumeFile } from "./file.js";
import { RequestRunner, sendRequest } from "./requests.js";
import { initializeTranslateTab, refreshTranslation } from "./translate.js";

const translateTab = getElement("translate-tab");
const fileTab = getElement("file-tab");
const correctTab = getElement("correct-tab");
const allTabs = [translateTab, fileTab, correctTab];

function openTab(selectedTab) {
  for (const tab of allTabs) {
    tab.ariaSelected = String(tab === selectedTab);
    tab.tabIndex = tab === selectedTab ? 0 : -1;
    getElement(tab.getAttribute("aria-controls")).hidden = tab !== selectedTab;
  }
  getElement("direction-row").hidden = selectedTab === correctTab;
  getElement("language-row").hidden = selectedTab !== correctTab;
  saveState("tab", selectedTab.id);
  if (selectedTab === fileTab) resumeFile();
}

function initializeTabs(tabs) {
  tabs.forEach((tab, index) => {
    tab.hidden = false;
    tab.onclick = () => openTab(tab);
    tab.onkeydown = (event) => {
      const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
      if (!step || event.altKey) return;
      const nextTab = tabs.at((index + step) % tabs.length);
      openTab(nextTab);
      nextTab.focus();
    };
  });
  openTab(tabs.find((tab) => tab.id === loadState("tab")) ?? tabs[0]);
}

async function fetchConfiguration(signal) {
  const fetchJson = async (path) => (await sendRequest(path, signal)).json();
  const [languages, correctors, flagDescriptions, settings] = await Promise.all(
    ["languages", "v2/languages", "flags", "frontend/settings"].map(fetchJson),
  );
  return { languages, correctors, flagDescriptions, settings };
}

function initializePage({ languages, correctors, flagDescriptions, settings }) {
  flagDescriptions.low_confidence = "the confidence is low"; // the server names a command-line flag
  const names = new Map(languages.map(({ code, name }) => [code, name]));
  for (const { code, name, targets } of languages) {
    for (const target of targets) {
      getElement("direction").add(new Option(`${name} → ${names.get(target)}`, `${code}:${target}`));
    }
  }
  for (const { name, longCode } of correctors) getElement("language").add(new Option(name, longCode));
  for (const id of ["direction", "language", "key"]) persistField(getElement(id));
  getElement("key-row").hidden = !settings.keyRequired;

  const tabs = [];
  const refreshFunctions = [];
  if (languages.length) {
    initializeTranslateTab(settings, flagDescriptions);
    tabs.push(translateTab);
    refreshFunctions.push(refreshTranslation);
  }
  if (settings.filesTranslation) {
    initializeFileTab(settings, flagDescriptions);
    tabs.push(fileTab);
    refreshFunctions.push(refreshFile);
  }
  if (correctors.length) {
    initializeCorrectTab();
    tabs.push(correctTab);
    refreshFunctions.push(refreshEdits);
  }
  const refreshAll = () => refreshFunctions.forEach((refresh) => refresh());
  getElement("key").oninput = refreshAll;
  getElement("language").onchange = refreshEdits;
  getElement("direction").onchange = () => {
    refreshTranslation();
    refreshFile();
  };
  refreshAll();
  initializeTabs(tabs);
}

new RequestRunner({
  statusElement: getElement("page-status"),
  busyMessage: "Loading…",
  send: fetchConfiguration,
  showResult: initializePage,
}).start();
