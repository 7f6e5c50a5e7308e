// What a model or a user writes enters the page only as text nodes, never as markup.

const $ = (selector, root = document) => root.querySelector(selector);
let conversation = [];
let running = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("#key").value) headers.Authorization = `Bearer ${$("#key").value}`;
  const response = await fetch(path, { headers, ...options });
  if (response.status === 401) {
    showSettings(true);
    $("#key-field").hidden = false;
    $("#key").focus();
    throw new Error("Enter the server's API key above.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The server closed the connection.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

// The little of Markdown that plain text shows badly: code, and bold.
const MARKS = /\n?^```.*\n([^]*?)(?:^```$\n*|(?![^]))|`([^`\n]+)`|\B\*\*(\S[^*\n]*)\*\*\B/m;

function format(text) {
  const tags = [null, "pre", "code", "strong"];
  return text.split(MARKS).flatMap((part, index) => {
    const tag = tags[index % tags.length];
    return !part ? [] : tag ? element(tag, part) : part;
  });
}

class Reply {
  view = $("#reply").content.firstElementChild.cloneNode(true);
  message = { role: "assistant", content: "", reasoning_content: "" };
  tokens = 0;
  ending = "";

  add({ choices: [choice], usage }) {
    const { content = "", reasoning_content = "" } = choice?.delta ?? {};
    this.message.content += content;
    this.message.reasoning_content += reasoning_content;
    if (content || reasoning_content) this.tokens += 1;
    this.tokens = usage?.completion_tokens ?? this.tokens;
    if (choice?.finish_reason === "length") this.ending = "reached the limit";
    this.latest = performance.now();
    this.first ??= this.latest;
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = null;
    const main = $("main");
    const following = main.scrollHeight - main.scrollTop - main.clientHeight < 48;
    $("details", this.view).hidden = !this.message.reasoning_content;
    $(".reasoning", this.view).textContent = this.message.reasoning_content.trim();
    $(".text", this.view).replaceChildren(...format(this.message.content.trim()));
    const rate = (1000 * (this.tokens - 1)) / (this.latest - this.first);
    const speed = rate > 0 && rate < Infinity && `${rate.toFixed(1)} tokens/s`;
    const count = `${this.tokens} token${this.tokens === 1 ? "" : "s"}`;
    $(".speed", this.view).textContent = [count, speed, this.ending].filter(Boolean).join(" · ");
    if (following) main.scrollTop = main.scrollHeight;
  }
}

async function send(content) {
  const turns = conversation;
  const question = { role: "user", content };
  const asked = element("article", content, { className: "user", dir: "auto" });
  const reply = new Reply();
  const system = $("#system").value.trim();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...turns, question];
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
  $("#log").append(asked, reply.view);
  reply.view.scrollIntoView();
  $("#prompt").value = $("#error").textContent = "";
  setRunning(new AbortController());
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const chunk of chunks(response)) reply.add(chunk);
  } catch (error) {
    reply.ending = "stopped";
    if (error.name !== "AbortError") $("#error").textContent = error.message;
  }
  setRunning(null);
  if (reply.tokens) {
    turns.push(question, reply.message);
    reply.view.ariaBusy = "false";
    reply.draw();
  } else {
    asked.remove();
    reply.view.remove();
    $("#prompt").value ||= content; // It got no answer, so it goes back to be edited.
  }
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

function showSettings(shown) {
  $("#settings").hidden = !shown;
  $("#toggle").ariaExpanded = String(shown);
}

async function connect() {
  try {
    $("#model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("#error").textContent = "";
  } catch (error) {
    $("#error").textContent = error.message;
  }
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  $("#prompt").focus();
  if (!running && $("#prompt").value.trim()) send($("#prompt").value);
};
$("#prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#stop").onclick = () => {
  running?.abort();
  $("#prompt").focus();
};
$("#clear").onclick = () => {
  $("#stop").onclick();
  conversation = [];
  $("#log").replaceChildren();
  $("#error").textContent = "";
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
$("#toggle").onclick = () => showSettings($("#settings").hidden);
$("#key").onchange = connect;
connect();
