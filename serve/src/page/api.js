// The page's requests. Their paths are relative, so that the page also works under a reverse proxy's prefix.

import * as store from "./store.js";

const dialog = document.getElementById("key");
let key = store.key();
/** The open question for the key, which all requests that lack one wait for. */
let asking = null;

/** Asks the user for the key, and says whether they have entered one. */
function askForKey() {
  asking ??= new Promise((resolve) => {
    const form = dialog.querySelector("form");
    document.getElementById("key-problem").hidden = key === null;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isEntered = dialog.returnValue === "entered";
      if (isEntered) {
        key = form.elements.key.value.trim();
        store.saveKey(key, form.elements.remember.checked);
      }
      form.elements.key.value = "";
      asking = null;
      resolve(isEntered);
    };
    dialog.showModal();
  });
  return asking;
}

/** Gives a successful response, or throws the server's own message. */
async function request(path, body, signal) {
  for (;;) {
    const sentKey = key;
    const headers = { "content-type": "application/json", ...(sentKey && { authorization: `Bearer ${sentKey}` }) };
    const options = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status === 401 && (sentKey !== key || (await askForKey()))) continue;
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The server has answered with status ${response.status}.`);
  }
}

export async function model() {
  return (await (await request("v1/models")).json()).data[0];
}

/** The steps that build the elements of a text in Markdown, whose code may have `colours`. */
export async function parseMarkdown({ text, colours }) {
  return (await (await request("page/markdown", { text, colours })).json()).steps;
}

/** Yields the chunks of a chat completion, and throws if the stream fails or breaks off. */
export async function* complete(fields, signal) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true } };
  const reader = (await request("v1/chat/completions", body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection has broken off before the reply was whole.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
