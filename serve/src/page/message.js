// Shows one message. All text goes into text nodes, and the page's security policy forbids any other way.

import { parseMarkdown } from "./api.js";
import { url } from "./images.js";

/** The least time between two parses of a text that is growing, in milliseconds. */
const PARSE_INTERVAL = 100;
/** Browsers fail on elements that are nested without limit. */
const MAX_DEPTH = 64;

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function copyButton(label, text) {
  const button = element("button", { type: "button", "aria-label": label }, "Copy");
  // Browsers have a clipboard only for pages on HTTPS or loopback.
  button.hidden = !navigator.clipboard;
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(() => "Copied", () => "Not copied");
  };
  button.onblur = () => (button.textContent = "Copy");
  return button;
}

/** Follows the server's steps: a string is text, an object opens an element, and null closes the latest. */
function build(steps) {
  const open = [document.createDocumentFragment()];
  for (const step of steps) {
    const parent = open.at(-1);
    if (step === null) open.pop();
    else if (typeof step === "string") parent.append(step);
    else if (open.length > MAX_DEPTH) open.push(parent);
    else {
      const { tag, ...attributes } = step;
      open.push(parent.appendChild(element(tag, attributes)));
    }
  }
  for (const code of open[0].querySelectorAll("pre")) {
    const language = element("span", {}, code.dataset.language ?? "");
    const figure = element("figure", {}, element("figcaption", {}, language, copyButton("Copy code", () => code.textContent)));
    code.replaceWith(figure);
    figure.append(code);
  }
  return open[0];
}

/** Keeps an element showing a text in Markdown, which may grow. */
class Markdown {
  #wanted = { text: "", colours: false };
  #isParsing = false;

  constructor(className) {
    this.element = element("div", { class: className, dir: "auto" });
  }

  /** Code gets its colours once the text `isWhole`. Colouring it at each parse would slow a model on the CPU. */
  async show(text, isWhole) {
    const colours = isWhole && text !== "";
    if (text === this.#wanted.text && colours === this.#wanted.colours) return;
    this.#wanted = { text, colours };
    if (this.#isParsing) return;
    this.#isParsing = true;
    for (let shown = null; shown !== this.#wanted; ) {
      shown = this.#wanted;
      const plain = () => [{ tag: "p", class: "plain" }, shown.text, null];
      this.#replace([...build(await parseMarkdown(shown).catch(plain)).childNodes]);
      await new Promise((resolve) => setTimeout(resolve, PARSE_INTERVAL));
    }
    this.#isParsing = false;
  }

  /** Leaves the blocks that have not changed in place, so that a selection or the focus in them survives. */
  #replace(blocks) {
    const old = [...this.element.childNodes];
    const changed = old.findIndex((block, index) => !blocks[index]?.isEqualNode(block));
    const kept = changed < 0 ? old.length : changed;
    old.slice(kept).forEach((block) => block.remove());
    blocks.slice(kept).forEach((block) => this.element.append(block));
  }
}

export function imageView(id) {
  const image = element("img", { alt: "An attached image" });
  url(id).then((found) => (image.src = found), () => {});
  return image;
}

export function questionView({ content, images = [] }) {
  return element("article", { class: "user plain", "aria-label": "You", dir: "auto" }, content, ...images.map(imageView));
}

export class AnswerView {
  #reasoning = new Markdown("reasoning");
  #content = new Markdown("content");
  #fold = element("details", {}, element("summary", {}, "Reasoning"), this.#reasoning.element);
  #figures = element("span", { class: "figures" });

  /** `answer` has `content`, `reasoning`, and once it is over the `figures` of its speed and end. */
  constructor(answer) {
    this.answer = answer;
    const footer = element("footer", {}, copyButton("Copy answer", () => answer.content), this.#figures);
    this.element = element("article", { class: "assistant", "aria-label": "Model" }, this.#fold, this.#content.element, footer);
    this.#fold.ontoggle = () => this.update();
    this.update();
  }

  update() {
    const { reasoning, content, figures } = this.answer;
    const isWhole = this.element.ariaBusy !== "true";
    this.#fold.hidden = !reasoning;
    if (this.#fold.open) this.#reasoning.show(reasoning, isWhole);
    this.#content.show(content, isWhole);
    this.#figures.textContent = figures ?? "";
  }
}
