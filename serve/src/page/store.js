// What the browser keeps. Each conversation has an entry of its own, so that tabs do not overwrite each other's.

const CHAT = "dsc.chat.";
const SETTINGS = "dsc.settings";
const KEY = "dsc.key";
const OPEN = "dsc.open";
const DRAFT = "dsc.draft";

/** Reads an entry. A browser may refuse all storage, and then the page works without it. */
function read(storage, name) {
  try {
    return JSON.parse(window[storage].getItem(name));
  } catch {
    return null;
  }
}

/** Writes an entry, or removes it if `value` is null. Says whether the browser has allowed that. */
function write(storage, name, value) {
  try {
    if (value === null) window[storage].removeItem(name);
    else window[storage].setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function chat(id) {
  const found = read("localStorage", CHAT + id);
  return Array.isArray(found?.messages) && found.messages.length > 0 ? found : null;
}

/** All conversations, the latest first. */
export function chats() {
  try {
    const ids = Object.keys(localStorage).filter((name) => name.startsWith(CHAT));
    return ids.map((name) => chat(name.slice(CHAT.length))).filter(Boolean).sort((one, other) => other.time - one.time);
  } catch {
    return [];
  }
}

export const saveChat = (chat) => write("localStorage", CHAT + chat.id, chat.messages.length > 0 ? chat : null);
export const deleteChat = (id) => write("localStorage", CHAT + id, null);

export const settings = () => read("localStorage", SETTINGS) ?? {};
export const saveSettings = (settings) => write("localStorage", SETTINGS, settings);

export const openChatId = () => read("sessionStorage", OPEN);
export const saveOpenChatId = (id) => write("sessionStorage", OPEN, id);

export const draft = () => read("sessionStorage", DRAFT) ?? "";
export const saveDraft = (text) => write("sessionStorage", DRAFT, text);

export const key = () => read("sessionStorage", KEY) ?? read("localStorage", KEY);

/** Keeps the API key for this tab, and beyond it only if the user has asked for that. */
export function saveKey(key, lasting) {
  write("sessionStorage", KEY, key);
  write("localStorage", KEY, lasting ? key : null);
}
