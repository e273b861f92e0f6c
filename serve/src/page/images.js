// The images of conversations, as data URLs. They are too large for `localStorage`, so a message holds only their ids.

const STORE = "images";

/** The images that this tab has met. Where the browser refuses all storage, they last until the tab is closed. */
const known = new Map();

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const database = Promise.resolve().then(() => {
  const request = indexedDB.open("dsc");
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return settled(request);
});

/** Makes a request of the store, and gives nothing if that fails. */
const ask = (mode, request) =>
  database.then((open) => settled(request(open.transaction(STORE, mode).objectStore(STORE)))).catch(() => undefined);

/** Reads a file, and gives the id under which it is kept. */
export async function add(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw new Error(`${file.name} cannot be read.`);
  const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
  known.set(id, reader.result);
  return id;
}

/** Has the browser keep the images of a message that has been sent. */
export const keep = (ids) => Promise.all(ids.map((id) => ask("readwrite", (store) => store.put(known.get(id), id))));

export const remove = (ids) => ids.forEach((id) => ask("readwrite", (store) => store.delete(id)));

export async function url(id) {
  const found = known.get(id) ?? (await ask("readonly", (store) => store.get(id)));
  if (!found) throw new Error("The browser has not kept an image of this conversation. Start a new one.");
  known.set(id, found);
  return found;
}
