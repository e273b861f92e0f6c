// The chat page: the open conversation, the list of the others, and the settings.

import * as api from "./api.js";
import * as images from "./images.js";
import { AnswerView, element, imageView, questionView } from "./message.js";
import * as store from "./store.js";

const byId = (id) => document.getElementById(id);
const [input, scroller, settingsForm] = [byId("input"), byId("scroller"), byId("settings").querySelector("form")];

let settings = store.settings();
let chat = store.chat(store.openChatId()) ?? newChat();
/** Stops the reply that is being written, if one is. */
let running = null;
/** Whether the view stays at the end of the conversation as that grows. */
let followsEnd = true;
/** The ids of the images that go with the next message. */
let attached = [];

function newChat() {
  return { id: crypto.getRandomValues(new Uint32Array(3)).join("-"), time: Date.now(), messages: [] };
}

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

function setDraft(text) {
  input.value = text;
  store.saveDraft(text);
  fitInput();
}

function setAttached(ids) {
  attached = ids;
  const view = (id) => {
    const remover = element("button", { type: "button", "aria-label": "Remove this image" }, imageView(id), "×");
    remover.onclick = () => setAttached(attached.filter((other) => other !== id));
    return remover;
  };
  byId("attached").replaceChildren(...ids.map(view));
}

/** Attaches the files that have been pasted, dropped or chosen. Their contents are the server's to judge. */
async function attach(files) {
  try {
    const added = await Promise.all([...files].map(images.add));
    setAttached([...attached, ...added]);
  } catch (error) {
    showError(error.message);
  }
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight + input.offsetHeight - input.clientHeight}px`;
}

function save(changed) {
  changed.time = Date.now();
  if (!store.saveChat(changed)) showError("The browser has no room to keep this conversation. Delete some others.");
  showList();
}

function showList() {
  const entry = ({ id, messages }) => {
    const title = messages[0].content.slice(0, 80) || "An image";
    const opener = element("button", { class: "title", "aria-current": id === chat.id, dir: "auto" }, title);
    const deleter = element("button", { class: "delete", "aria-label": `Delete ${title}` }, "×");
    opener.onclick = () => open(id === chat.id ? chat : (store.chat(id) ?? newChat()));
    deleter.onclick = () => {
      if (!confirm(`Delete "${title}"?`)) return;
      store.deleteChat(id);
      images.remove(messages.flatMap((message) => message.images ?? []));
      if (id !== chat.id) return showList();
      chat.isDeleted = true;
      open(newChat());
    };
    return element("li", {}, opener, deleter);
  };
  byId("chat-list").replaceChildren(...store.chats().map(entry));
}

function showMessages() {
  const view = (message) => (message.role === "user" ? questionView(message) : new AnswerView(message).element);
  byId("messages").replaceChildren(...chat.messages.map(view));
  followsEnd = true;
}

function showButtons() {
  const hadFocus = document.activeElement.matches("#composer button");
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  byId("regenerate").hidden = running !== null || chat.messages.length === 0;
  // A hidden button loses the focus. On a phone, moving it to the input would bring up the keyboard.
  if (hadFocus && matchMedia("(pointer: fine)").matches) input.focus();
}

function open(other) {
  if (other !== chat) {
    running?.abort();
    chat = other;
    showMessages();
  }
  store.saveOpenChatId(chat.id);
  byId("toggle-chats").ariaExpanded = "false";
  showError("");
  showList();
  showButtons();
  fitInput();
  input.focus();
}

async function requestFor(messages) {
  const { system, ...sampling } = settings;
  const imagePart = async (id) => ({ type: "image_url", image_url: { url: await images.url(id) } });
  const turn = async ({ role, content, reasoning, images: ids = [] }) => ({
    role,
    content: ids.length ? [{ type: "text", text: content }, ...(await Promise.all(ids.map(imagePart)))] : content,
    reasoning_content: reasoning || undefined,
  });
  const turns = await Promise.all(messages.map(turn));
  return { ...sampling, messages: [...(system ? [{ role: "system", content: system }] : []), ...turns] };
}

/** Streams the reply to `messages` into `view`, until it is whole or `signal` stops it. */
async function write(messages, view, signal) {
  const { answer } = view;
  let [tokens, start, end, cause] = [0, null, null, null];
  const describe = () => {
    // The first token is the prompt's work, so the rate is that of the others.
    const rate = tokens > 1 && end > start ? `${(((tokens - 1) * 1000) / (end - start)).toFixed(1)} tokens/s` : null;
    answer.figures = [`${tokens} ${tokens === 1 ? "token" : "tokens"}`, rate, cause].filter(Boolean).join(" · ");
    view.update();
  };
  try {
    for await (const { choices: [choice], usage } of api.complete(await requestFor(messages), signal)) {
      const { content, reasoning_content: reasoning } = choice?.delta ?? {};
      answer.content += content ?? "";
      answer.reasoning += reasoning ?? "";
      // A chunk is nearly always one token, and the last one has the true count.
      tokens = usage?.completion_tokens ?? tokens + (content || reasoning ? 1 : 0);
      end = performance.now();
      start ??= end;
      if (choice?.finish_reason === "length") cause = "cut off at the limit";
      describe();
    }
  } catch (error) {
    if (!signal.aborted) throw error;
    cause = "stopped";
    describe();
  }
}

/** Answers the question that `messages` end with. If that fails, the conversation is as it was, and a new question is
 * back in the input. */
async function reply(messages, { content: typed = "", images: ids = [] } = {}) {
  const [own, before] = [chat, chat.messages];
  const view = new AnswerView({ role: "assistant", content: "", reasoning: "" });
  // Only the views that change are replaced.
  const list = byId("messages");
  while (list.children.length > messages.length) list.lastChild.remove();
  list.append(...messages.slice(list.children.length).map(questionView), view.element);
  view.element.ariaBusy = "true";
  own.messages = [...messages, view.answer];
  [running, followsEnd, byId("status").textContent] = [new AbortController(), true, ""];
  showError("");
  showButtons();
  save(own);
  images.keep(ids);
  try {
    await write(messages, view, running.signal);
    byId("status").textContent = "The reply has ended.";
  } catch (error) {
    own.messages = before;
    setDraft([typed, input.value].filter(Boolean).join("\n\n"));
    images.remove(ids);
    setAttached([...ids, ...attached]);
    showMessages();
    showError(error.message);
  }
  [running, view.element.ariaBusy] = [null, "false"];
  view.update();
  if (!own.isDeleted) save(own);
  showButtons();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || (!input.value.trim() && attached.length === 0)) return;
  const question = { role: "user", content: input.value, ...(attached.length > 0 && { images: attached }) };
  setDraft("");
  setAttached([]);
  reply([...chat.messages, question], question);
};
byId("add-image").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => attach(target.files).then(() => (target.value = ""));
// Office programs put a picture of copied text beside the text itself, which is what is meant.
input.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
};
document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
document.ondrop = (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
byId("regenerate").onclick = () => reply(chat.messages.slice(0, -1));
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => open(newChat());
byId("toggle-chats").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));

input.oninput = () => {
  store.saveDraft(input.value);
  fitInput();
};
input.onkeydown = (event) => {
  // On a phone, Enter is the only way to break a line. Within an input method, it confirms a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
document.onkeydown = ({ key }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
};

byId("open-settings").onclick = () => {
  for (const field of settingsForm.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  byId("settings").showModal();
};
settingsForm.onsubmit = () => {
  const given = [...settingsForm.querySelectorAll("[name]")].filter((field) => field.value !== "");
  settings = Object.fromEntries(given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
  store.saveSettings(settings);
};

scroller.onscroll = () => (followsEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80);
new ResizeObserver(() => followsEnd && scroller.scrollTo(0, scroller.scrollHeight)).observe(byId("messages"));
// A reload keeps as much of a reply as has come.
window.onpagehide = () => running && store.saveChat(chat);
// Another tab has changed a conversation or the settings.
window.onstorage = () => {
  const stored = store.chat(chat.id);
  if (!running && stored && stored.time > chat.time) {
    chat = stored;
    showMessages();
  }
  settings = store.settings();
  showList();
};

input.value = store.draft();
showMessages();
open(chat);
api.model().then(
  ({ id, input_modalities: modalities }) => {
    byId("model").textContent = document.title = id;
    byId("add-image").hidden = !modalities.includes("image");
  },
  (error) => showError(error.message),
);
